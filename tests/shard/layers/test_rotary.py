import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding

from shoal_shard.layers.parts import Parts
from shoal_shard.layers.rotary import Rotary
from shoal_shard.models.registry import read_config
from shoal_shard.parallel.group import Layout
from tests.support.checkpoints import ABSENT, CONFIGS, write_config

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rope_scaling": None},
        {"rope_scaling": {"type": "linear", "factor": 3}},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2}},
        {"rope_scaling": YARN | {"attention_factor": 0.8}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}},
        {"rope_scaling": YARN | {"factor": None}},
    ],
    ids=str,
)
def test_the_table_of_a_full_size_model_matches_transformers(tmp_path, changes):
    write_config(tmp_path, CONFIGS / "llama-3.1-8b", **changes)
    parts = Parts(None, Layout(), torch.bfloat16, torch.device("cpu"), context_length=9000)
    table = Rotary(parts, read_config(tmp_path)).cos_sin
    cos, sin = LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path))(torch.zeros(1), torch.arange(9000)[None])
    torch.testing.assert_close(table, torch.cat([cos[0, :, :64], sin[0, :, :64]], dim=1), atol=1e-4, rtol=0)


def test_the_attn_factor_of_r1s_qwen_distillation_cancels_the_default_magnitude(tmp_path):
    write_config(tmp_path, CONFIGS / "qwen3-8b", rope_scaling=YARN | {"attn_factor": 0.8782488562869419})
    parts = Parts(None, Layout(), torch.bfloat16, torch.device("cpu"), context_length=1)
    assert Rotary(parts, read_config(tmp_path)).cos_sin[0, :64].tolist() == [1] * 64  # the cosines of position 0


@pytest.mark.parametrize("context", [4096, 4097])
@pytest.mark.parametrize(
    ("changes", "in_rope"),
    [
        ({}, {}),
        ({}, {"attention_factor": 1.1}),
        ({}, {"factor": 8.0}),
        ({"original_max_position_embeddings": ABSENT}, {}),
    ],
)
def test_longrope_takes_the_factors_of_a_sequence_as_long_as_the_context(tmp_path, context, changes, in_rope):
    rope = json.loads((CONFIGS / "phi-4-mini" / "config.json").read_text())["rope_scaling"]
    write_config(tmp_path, CONFIGS / "phi-4-mini", rope_scaling=rope | in_rope, **changes)
    parts = Parts(None, Layout(), torch.bfloat16, torch.device("cpu"), context, overhang=4)
    table = Rotary(parts, read_config(tmp_path)).cos_sin[:context]
    cos, sin = Phi3RotaryEmbedding(AutoConfig.from_pretrained(tmp_path))(torch.zeros(1), torch.arange(context)[None])
    torch.testing.assert_close(table[:, :48], cos[0, :, :48], atol=1e-4, rtol=0)
    torch.testing.assert_close(table[:, 64:112], sin[0, :, :48], atol=1e-4, rtol=0)
