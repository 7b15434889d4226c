"""Multi-head latent attention. Ranks split the heads, and each keeps the whole latent of every token."""

from torch import Tensor, nn

from shoal_kernels.interface import AttentionShape, LatentShape
from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.config.split import Share, split
from shoal_shard.layers.attention import DUMMY_OUTPUT_GAIN
from shoal_shard.layers.cache import Paged
from shoal_shard.layers.linear import Linear, Projection, Unpacked
from shoal_shard.layers.norm import RMSNorm
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.rotary import Rotary
from shoal_shard.layers.step import Step
from shoal_shard.layers.stream import Normed, Stream

LATENT_NORM_EPS = 1e-6  # whatever `rms_norm_eps` says, as in DeepSeek's code


class LatentAttention(nn.Module):
    """Its weights have DeepSeek's names in every family. Without `query_rank`, one matrix makes the queries."""

    def __init__(
        self,
        parts: Parts,
        config: ModelConfig,
        name: str,
        layer: int,
        rotary: Rotary,
        sizes: LatentShape,
        query_rank: int | None,
        scale: float,
    ) -> None:
        super().__init__()
        self.kernels = parts.kernels
        self.group = parts.layout.shard
        self.layer, self.rotary = layer, rotary
        heads = split(config.num_attention_heads, self.group.size, "attention heads")[self.group.rank]
        query_dim, row_dim = sizes.key_dim + sizes.rotary_dim, sizes.latent_dim + sizes.rotary_dim
        self.shape = AttentionShape(heads.size, 1, row_dim, scale, None, sizes)
        self.cache = Paged(self.shape, parts.kv_dtype, model_kv_heads=1)

        hidden = Share.whole(config.hidden_size)
        self.query_norm = self.query_up = None
        if query_rank is None:
            query = Projection(f"{name}.q_proj", heads.times(query_dim))
        else:
            query = Projection(f"{name}.q_a_proj", Share.whole(query_rank))
            self.query_norm = RMSNorm(parts, f"{name}.q_a_layernorm", query_rank, LATENT_NORM_EPS)
            query_up = Projection(f"{name}.q_b_proj", heads.times(query_dim))
            self.query_up = Linear(parts, query.outputs, [query_up], bias=False)
        kv = Projection(f"{name}.kv_a_proj_with_mqa", Share.whole(row_dim))
        self.down = Linear(parts, hidden, [query, kv], bias=False)
        self.latent_norm = RMSNorm(parts, f"{name}.kv_a_layernorm", sizes.latent_dim, LATENT_NORM_EPS)
        up = Projection(f"{name}.kv_b_proj", heads.times(sizes.key_dim + sizes.value_dim))
        self.up = Unpacked(parts, sizes.latent_dim, up, usually_packed=True)
        output = Projection(f"{name}.o_proj", hidden)
        self.output = Linear(parts, heads.times(sizes.value_dim), [output], bias=False, dummy_gain=DUMMY_OUTPUT_GAIN)

    def forward(self, normed: Normed, step: Step) -> Tensor:
        cache, slots, attend = step.paged(self.layer)
        # One name for every stage, so that each tensor is freed as soon as the next exists.
        x = self._queries(normed.projected(self.down), step.positions, slots, cache)
        x = attend(x, self.up.tensor.unflatten(0, (self.shape.heads, -1)), cache)
        x = self.output.forward(x.flatten(1))
        return self.group.all_reduce(x)

    def _queries(self, down: Tensor, positions: Tensor, slots: Tensor, cache: Tensor) -> Tensor:
        """Also stores the step's latents."""
        row_dim, norm = self.shape.head_dim, self.latent_norm
        queries, kv = down.split_with_sizes([self.down.width - row_dim, row_dim], dim=1)
        if self.query_norm is not None and self.query_up is not None:
            queries = Stream(queries.contiguous()).normed(self.query_norm).projected(self.query_up)
        queries, cos_sin = queries.unflatten(1, (self.shape.heads, -1)), self.rotary.cos_sin
        return self.kernels.latent_rope_and_store(queries, kv, norm.weight, norm.eps, cos_sin, positions, slots, cache)
