"""Writes the checkpoints beside this file. From the repository's root, with auto-round 0.16.1 installed:

python -m tests.data.auto_round.make
"""

import shutil
import tempfile
from pathlib import Path

from auto_round import AutoRound
from safetensors.torch import load_file, save_file

from tests.support.models import save_small_model

HERE = Path(__file__).parent
KINDS = {"gptq": ("auto_gptq", True), "gptq_asymmetric": ("auto_gptq", False), "awq": ("auto_awq", False)}
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
DOWN = "model.layers.0.mlp.down_proj.weight"

with tempfile.TemporaryDirectory() as scratch:
    source = save_small_model("qwen2", Path(scratch, "source"), tie_word_embeddings=True, **SIZES)
    save_file({DOWN: load_file(source / "model.safetensors")[DOWN].half()}, HERE / "down_proj.safetensors")
    for name, (file_format, symmetric) in KINDS.items():
        rounder = AutoRound(
            str(source), bits=4, group_size=32, sym=symmetric, iters=0, disable_opt_rtn=True, device_map="cpu"
        )
        rounder.quantize_and_save(str(Path(scratch, name)), format=file_format)
        (written,) = Path(scratch, name).rglob("model.safetensors")
        (HERE / name).mkdir(exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(written.parent / file, HERE / name / file)
