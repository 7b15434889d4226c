"""Llama: pre-norm layers of grouped-query attention, with rotary positions, and a SwiGLU MLP."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from shoal_shard.checkpoint.config import Flag, ModelConfig
from shoal_shard.layers.attention import Attention
from shoal_shard.layers.latent_attention import LatentAttention
from shoal_shard.layers.mlp import GatedMLP
from shoal_shard.layers.moe import MixtureOfExperts
from shoal_shard.layers.norm import RMSNorm
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.rotary import Rotary
from shoal_shard.layers.step import Step
from shoal_shard.layers.stream import Stream
from shoal_shard.layers.vocabulary import TokenMatrix
from shoal_shard.models.model import Model

QKVO = "q_proj", "k_proj", "v_proj", "o_proj"
GATE_UP_DOWN = "gate_proj", "up_proj", "down_proj"


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    model_type = "llama"
    attention_bias: Flag
    mlp_bias: Flag


class LlamaLayer(nn.Module):
    def __init__(
        self,
        parts: Parts,
        config: ModelConfig,
        name: str,
        attention: Attention | LatentAttention,
        mlp: GatedMLP | MixtureOfExperts,
    ) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(parts, f"{name}.input_layernorm", config.hidden_size, config.rms_norm_eps)
        self.attention = attention
        self.mlp_norm = RMSNorm(parts, f"{name}.post_attention_layernorm", config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def forward(self, x: Stream, step: Step) -> None:
        x += self.attention.forward(x.normed(self.attention_norm), step)
        x += self.mlp.forward(x.normed(self.mlp_norm), step)


class LlamaModel(Model):
    def __init__(self, parts: Parts, config: ModelConfig, layers: Sequence[LlamaLayer]) -> None:
        super().__init__()
        sizes, tied = (config.vocab_size, config.hidden_size), config.tie_word_embeddings
        self.embedding = TokenMatrix(parts, "model.embed_tokens", *sizes, tied_name="lm_head" if tied else None)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(parts, "model.norm", config.hidden_size, config.rms_norm_eps)
        self.head = self.embedding if tied else TokenMatrix(parts, "lm_head", *sizes)
        self.caches = [layer.attention.cache for layer in layers]

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding.embed(token_ids)

    def forward(self, step: Step) -> Tensor:
        x = Stream(self.embed(step.token_ids))
        for layer in self.layers:
            layer(x, step)
        return x.normed(self.norm).tensor()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)


def build(parts: Parts, config: LlamaConfig) -> LlamaModel:
    rotary, layers, bias = Rotary(parts, config), [], config.attention_bias
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        attention = Attention(parts, config, f"{name}.self_attn", QKVO, index, rotary, qkv_bias=bias, output_bias=bias)
        mlp = GatedMLP(parts, config, f"{name}.mlp", GATE_UP_DOWN, bias=config.mlp_bias)
        layers.append(LlamaLayer(parts, config, name, attention, mlp))
    return LlamaModel(parts, config, layers)
