"""GraniteMoe: Mixtral with its experts stored in stacks, and with the multipliers that its config gives."""

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.layers.moe import ExpertNames
from shoal_shard.layers.parts import Parts
from shoal_shard.models.causal_lm import CausalLM
from shoal_shard.models.llama import llama_like

_EXPERTS = ExpertNames(
    "block_sparse_moe",
    "router.layer",
    gate="input_linear",
    up="input_linear",
    down="output_linear",
    fused_block="block_sparse_moe",
    fused_router="router",
)


def granite_moe(config: ModelConfig, parts: Parts) -> CausalLM:
    bias = config.attention_bias
    return llama_like(config, parts, qkv_bias=bias, output_bias=bias, experts=_EXPERTS)
