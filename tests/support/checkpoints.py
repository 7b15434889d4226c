"""Published configs, and edits to a checkpoint's config."""

import json
from pathlib import Path

CONFIGS = Path(__file__).parents[1] / "data" / "configs"
ABSENT = object()


def write_config(folder, base, **changes):
    """Gives `folder` the config.json of the folder `base`, with keys changed, or removed where they are ABSENT."""
    values = json.loads((base / "config.json").read_text()) | changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({k: v for k, v in values.items() if v is not ABSENT}, indent=2))
    return folder


def write_toy(folder, base="qwen3-0.6b", **changes):
    """A published config cut down to one narrow layer, for dummy weights. FlashInfer can serve its heads."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "max_position_embeddings": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    return write_config(folder, CONFIGS / base, vocab_size=300, bos_token_id=0, eos_token_id=1, **sizes | changes)
