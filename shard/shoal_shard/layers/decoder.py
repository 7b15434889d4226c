"""A stack of pre-norm transformer layers."""

from collections.abc import Sequence

from torch import Tensor, nn

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.layers.attention import Attention
from shoal_shard.layers.latent_attention import LatentAttention
from shoal_shard.layers.mlp import GatedMLP
from shoal_shard.layers.module import Module
from shoal_shard.layers.moe import MixtureOfExperts
from shoal_shard.layers.norm import RMSNorm
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.step import Step
from shoal_shard.layers.stream import Stream


class DecoderLayer(Module):
    """Two blocks, each of which reads the stream through a norm and adds its output to it."""

    def __init__(
        self,
        parts: Parts,
        config: ModelConfig,
        name: str,
        attention: Attention | LatentAttention,
        mlp: GatedMLP | MixtureOfExperts,
    ) -> None:
        super().__init__()
        self.layout = parts.layout
        self.attention_norm = RMSNorm(parts, f"{name}.input_layernorm", config.hidden_size, config.norm_eps)
        self.attention = attention
        self.mlp_norm = RMSNorm(parts, f"{name}.post_attention_layernorm", config.hidden_size, config.norm_eps)
        self.mlp = mlp

    def forward(self, stream: Stream, step: Step) -> None:
        stream.add(self.attention.forward(stream, self.attention_norm, step))
        stream.add(self.layout.scatter(self._mlp_share(stream, step.counts), step.counts))

    def _mlp_share(self, stream: Stream, counts: tuple[int, ...]) -> Tensor:
        if isinstance(self.mlp, GatedMLP) and len(counts) == 1:
            return self.mlp.from_stream(stream, self.mlp_norm)
        # A router reads the normalized tokens too, and so do the other shards of a pod.
        partial: Tensor = self.mlp(self.layout.gather(stream.normalized(self.mlp_norm), counts))
        return partial


class Decoder(Module):
    """Maps [tokens, hidden_size] through the layers and a final norm."""

    def __init__(self, parts: Parts, layers: Sequence[DecoderLayer], norm: RMSNorm) -> None:
        super().__init__()
        self.parts = parts
        self.layers = tuple(layers)
        self.registered = nn.ModuleList(layers)  # torch finds the layers here; the tuple keeps their type
        self.norm = norm
        self.caches = tuple(layer.attention.cache for layer in layers)

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        stream = Stream(hidden)
        for layer in self.registered:
            layer(stream, step)
        return stream.normalized(self.norm)
