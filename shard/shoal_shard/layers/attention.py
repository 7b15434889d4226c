"""Grouped-query attention over the paged cache, split by heads over the ranks of a shard."""

from collections.abc import Iterator

from torch import Tensor, nn

from shoal_kernels.interface import AttentionShape, QKNorm
from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.config.split import Share, split_heads
from shoal_shard.layers.cache import Paged
from shoal_shard.layers.linear import Linear, Projection, locate_projections
from shoal_shard.layers.norm import RMSNorm
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.rotary import Rotary
from shoal_shard.layers.step import Step
from shoal_shard.layers.stream import Normed

# Random attention averages over the context. At full strength it would make the tokens of a deep model alike, and
# they would all choose the same experts.
DUMMY_OUTPUT_GAIN = 0.05


class Attention(nn.Module):
    """`names` are those of the query, key, value and output projections, and `qk_norm` those of two per-head norms."""

    def __init__(
        self,
        parts: Parts,
        config: ModelConfig,
        name: str,
        names: tuple[str, str, str, str],
        layer: int,
        rotary: Rotary,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: tuple[str, str] | None = None,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        self.kernels, self.group = parts.kernels, parts.layout.shard
        self.layer, self.rotary = layer, rotary
        head_dim, window = config.head_dim, config.windows[layer]
        shares = split_heads(config.num_attention_heads, config.num_key_value_heads, self.group.size)
        heads, kv_heads = shares[self.group.rank]
        # A window that hides nothing is left out, since layers without one share a plan.
        masked_window = window if window and window < parts.row_length else None
        self.shape = AttentionShape(heads.size, kv_heads.size, head_dim, scale or head_dim**-0.5, masked_window)
        self.cache = Paged(self.shape, parts.kv_dtype, kv_heads.total, window)

        hidden, queries, keys = Share.whole(config.hidden_size), heads.times(head_dim), kv_heads.times(head_dim)
        query, key, value, output = locate_projections(name, names, (queries, keys, keys, hidden))
        fused = [*_paired(query, config), *_paired(key, config), value]
        self.qkv = Linear(parts, hidden, fused, bias=qkv_bias)
        self.output = Linear(parts, queries, [output], bias=output_bias, dummy_gain=DUMMY_OUTPUT_GAIN)
        self.query_norm = self.key_norm = None
        if qk_norm:
            assert config.rotary_dim == head_dim, "the norms' weights would have to be reordered as the heads are"
            norms = (RMSNorm(parts, f"{name}.{each}", head_dim, config.rms_norm_eps) for each in qk_norm)
            self.query_norm, self.key_norm = norms

    def forward(self, normed: Normed, step: Step) -> Tensor:
        cache, slots, attend = step.paged(self.layer)
        # One name for every stage, so that each tensor is freed as soon as the next exists.
        x = normed.projected(self.qkv)
        x = self.kernels.rope_and_store(x, self._qk_norm(), self.rotary.cos_sin, step.positions, slots, cache)
        x = attend(x, cache)
        x = self.output.forward(x.flatten(1))
        return self.group.all_reduce(x)

    def _qk_norm(self) -> QKNorm | None:
        if self.query_norm is None or self.key_norm is None:
            return None
        return QKNorm(self.query_norm.weight, self.key_norm.weight, self.query_norm.eps)


def _paired(projection: Projection, config: ModelConfig) -> Iterator[Projection]:
    """Kernels rotate each value of a head's first half with its like in the second. Where RoPE takes only the start of
    a head, the rows are loaded in an order that pairs them so. Queries and keys alike are, which leaves their products.
    """
    width, rotated, rows = config.head_dim, config.rotary_dim, projection.outputs
    if rotated == width:
        yield projection
        return
    middle = (rotated + width) // 2
    for head in range(rows.start, rows.stop, width):
        for start, stop in (0, rotated // 2), (rotated, middle), (rotated // 2, rotated), (middle, width):
            yield Projection(projection.name, Share(head + start, head + stop, rows.total))
