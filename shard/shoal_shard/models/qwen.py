"""The Qwen models, which differ from Llama inside attention. Qwen3-MoE is Qwen3 with experts."""

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.layers.parts import Parts
from shoal_shard.models.causal_lm import CausalLM
from shoal_shard.models.llama import llama_like


def qwen2(config: ModelConfig, parts: Parts) -> CausalLM:
    """Queries, keys and values have biases."""
    return llama_like(config, parts, qkv_bias=True)


def qwen3(config: ModelConfig, parts: Parts) -> CausalLM:
    """Each query and key head is normalized before it is rotated."""
    return llama_like(config, parts, qkv_bias=config.attention_bias, output_bias=config.attention_bias, qk_norm=True)
