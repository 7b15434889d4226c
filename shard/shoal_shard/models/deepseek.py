"""DeepSeek-V2 and V3: latent attention, then an MLP in the first layers and routed and shared experts in the rest."""

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.layers.decoder import DecoderLayer
from shoal_shard.layers.latent_attention import LatentAttention
from shoal_shard.layers.mlp import GatedMLP
from shoal_shard.layers.moe import ExpertNames, MixtureOfExperts
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.rotary import Rotary
from shoal_shard.models.causal_lm import CausalLM


def deepseek(config: ModelConfig, parts: Parts) -> CausalLM:
    rotary = Rotary(parts, config.rope, config.head_dim)
    layers = [
        deepseek_layer(config, parts, f"model.layers.{index}", index, rotary, sparse=config.is_sparse(index))
        for index in range(config.layers)
    ]
    return CausalLM(parts, config, layers)


def deepseek_layer(
    config: ModelConfig, parts: Parts, name: str, index: int, rotary: Rotary, *, sparse: bool
) -> DecoderLayer:
    attention = LatentAttention(parts, config, f"{name}.self_attn", index, rotary)
    mlp = (
        MixtureOfExperts(parts, config, name, ExpertNames())
        if sparse
        else GatedMLP(parts, f"{name}.mlp", config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
    )
    return DecoderLayer(parts, config, name, attention, mlp)
