"""Llama and Mistral: grouped-query attention with rotary positions, and a SwiGLU MLP, each after an RMSNorm."""

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.layers.attention import Attention
from shoal_shard.layers.decoder import DecoderLayer
from shoal_shard.layers.mlp import GatedMLP
from shoal_shard.layers.moe import ExpertNames, MixtureOfExperts
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.rotary import Rotary
from shoal_shard.models.causal_lm import CausalLM

_USUAL_NAMES = ExpertNames()


def llama(config: ModelConfig, parts: Parts) -> CausalLM:
    bias = config.attention_bias
    return llama_like(config, parts, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def mistral(config: ModelConfig, parts: Parts) -> CausalLM:
    """Llama without biases, and with the sliding window that its config gives."""
    return llama_like(config, parts)


def llama_like(
    config: ModelConfig,
    parts: Parts,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    experts: ExpertNames = _USUAL_NAMES,
) -> CausalLM:
    rotary = Rotary(parts, config.rope, config.head_dim)
    layers = []
    for index in range(config.layers):
        name = f"model.layers.{index}"
        attention = Attention(
            parts,
            config,
            f"{name}.self_attn",
            index,
            rotary,
            window=config.windows[index],
            qkv_bias=qkv_bias,
            output_bias=output_bias,
            qk_norm=qk_norm,
        )
        mlp = (
            MixtureOfExperts(parts, config, name, experts)
            if config.is_sparse(index)
            else GatedMLP(parts, f"{name}.mlp", config.hidden_size, config.intermediate_size, bias=mlp_bias)
        )
        layers.append(DecoderLayer(parts, config, name, attention, mlp))
    return CausalLM(parts, config, layers)
