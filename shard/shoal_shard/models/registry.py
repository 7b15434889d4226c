"""Which code builds which architecture."""

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.layers.parts import Parts
from shoal_shard.models.causal_lm import CausalLM
from shoal_shard.models.llama import llama, mistral
from shoal_shard.models.qwen import qwen2, qwen3

BUILDERS = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": qwen3,
}


def build_model(config: ModelConfig, parts: Parts) -> CausalLM:
    """This rank's share of the model, with uninitialized weights. On the meta device it takes no memory."""
    return BUILDERS[config.architecture](config, parts)
