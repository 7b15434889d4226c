"""Grouped-query attention over the paged cache, split by heads over the ranks of a shard."""

from torch import Tensor

from shoal_kernels.interface import AttentionShape, QKNorm
from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.config.split import Share, split_heads
from shoal_shard.layers.cache import Paged
from shoal_shard.layers.linear import Linear, Projection
from shoal_shard.layers.module import Module
from shoal_shard.layers.norm import RMSNorm
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.rotary import Rotary
from shoal_shard.layers.step import Step
from shoal_shard.layers.stream import Stream

# Random attention averages over the context. At full strength it would make the tokens of a deep model alike, and
# they would all choose the same experts.
DUMMY_OUTPUT_GAIN = 0.05


class Attention(Module):
    def __init__(
        self,
        parts: Parts,
        config: ModelConfig,
        name: str,
        layer: int,
        rotary: Rotary,
        *,
        window: int | None,
        qkv_bias: bool,
        output_bias: bool,
        qk_norm: bool,
    ) -> None:
        super().__init__()
        self.kernels = parts.kernels
        self.group = parts.layout.shard
        self.layer, self.rotary = layer, rotary
        head_dim = config.head_dim
        heads, kv_heads = split_heads(config.heads, config.kv_heads, self.group.size)[self.group.rank]
        # A window that hides nothing is left out, since layers without one share a plan.
        hiding = window if window and window < parts.context_length else None
        self.shape = AttentionShape(heads.size, kv_heads.size, head_dim, config.attention_scale, hiding)
        self.cache = Paged(self.shape, parts.kv_dtype, kv_heads.total, window)

        hidden = Share.whole(config.hidden_size)
        fused = [
            Projection(f"{name}.q_proj", heads.times(head_dim)),
            Projection(f"{name}.k_proj", kv_heads.times(head_dim)),
            Projection(f"{name}.v_proj", kv_heads.times(head_dim)),
        ]
        self.qkv = Linear(parts, hidden, fused, bias=qkv_bias)
        output = Projection(f"{name}.o_proj", hidden)
        self.output = Linear(parts, heads.times(head_dim), [output], bias=output_bias, dummy_gain=DUMMY_OUTPUT_GAIN)
        self.output_scale = config.multipliers.residual
        self.query_norm = RMSNorm(parts, f"{name}.q_norm", head_dim, config.norm_eps) if qk_norm else None
        self.key_norm = RMSNorm(parts, f"{name}.k_norm", head_dim, config.norm_eps) if qk_norm else None

    def forward(self, stream: Stream, norm: RMSNorm, step: Step) -> Tensor:
        cache, slots, attend = step.paged(self.layer)
        # One name for every stage, so that each tensor is freed as soon as the next exists.
        x = stream.projected(norm, self.qkv)
        x = self.kernels.rope_and_store(x, self._qk_norm(), self.rotary.cos_sin, step.positions, slots, cache)
        x = attend(x, cache)
        x = self.output.forward(x.flatten(1))
        return self.group.all_reduce(x if self.output_scale == 1 else x.mul_(self.output_scale))

    def _qk_norm(self) -> QKNorm | None:
        if self.query_norm is None or self.key_norm is None:
            return None
        return QKNorm(self.query_norm.weight, self.key_norm.weight, self.query_norm.eps)
