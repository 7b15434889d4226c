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


_TOY = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 2}
_TOY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 64, "max_position_embeddings": 512}
_TOY |= {"num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_TOY |= {"vocab_size": 512, "bos_token_id": 0, "eos_token_id": 1, "first_k_dense_replace": 1}


def write_toy_config(folder, base, **changes):
    """As `write_config`, with the architecture kept and every size made small."""
    published = json.loads((base / "config.json").read_text())
    return write_config(folder, base, **{key: size for key, size in _TOY.items() if key in published} | changes)


def write_toy(folder, base="qwen3-0.6b", **changes):
    """A toy of one layer, with grouped heads that FlashInfer can serve."""
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 64, "vocab_size": 300}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    return write_toy_config(folder, CONFIGS / base, **sizes | changes)
