"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.layers.moe import ExpertNames
from shoal_shard.layers.parts import Parts
from shoal_shard.models.causal_lm import CausalLM
from shoal_shard.models.llama import llama_like

_EXPERTS = ExpertNames("block_sparse_moe", gate="experts.{}.w1", up="experts.{}.w3", down="experts.{}.w2")


def mixtral(config: ModelConfig, parts: Parts) -> CausalLM:
    return llama_like(config, parts, experts=_EXPERTS)
