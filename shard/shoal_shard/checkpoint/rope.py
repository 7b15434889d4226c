"""A checkpoint's rotary position settings, from either spelling."""

import math
from dataclasses import dataclass

from shoal_shard.checkpoint.fields import Fields


@dataclass(frozen=True)
class LinearScaling:
    factor: float
    original_context: int


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_context: int
    slow_turns: float  # pairs that turn less often than this within the original context are slowed by `factor`
    fast_turns: float  # and those that turn more often than this are kept


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_context: int
    slow_turns: float
    fast_turns: float
    truncate: bool  # whether the blend starts and ends on whole pairs
    magnitude: float  # multiplies the cosines and sines
    latent_magnitude: float  # multiplies the whole queries and keys of latent attention


Scaling = LinearScaling | Llama3Scaling | YarnScaling


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    scaling: Scaling | None

    def context(self, stated: int) -> int:
        """The longest context, given `max_position_embeddings`, which is often left as it was before scaling."""
        if isinstance(self.scaling, LinearScaling | YarnScaling):
            return max(stated, int(self.scaling.original_context * self.scaling.factor))
        return stated


_ORIGINAL = "original_max_position_embeddings"
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL)
_KEYS_BY_TYPE = {
    "default": (),
    "linear": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("beta_fast", "beta_slow", "truncate", "finetuned"),
        *("attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
    ),
}


def read_rope(config: Fields, default_theta: float) -> RopeConfig:
    # Model cards tell users to add `rope_scaling` by hand, so it wins over `rope_parameters`, as in transformers.
    saved, added = config.section("rope_parameters"), config.section("rope_scaling")
    rope = added if added.values else saved
    kind = rope.choice(rope.spelling("rope_type", "type"), _KEYS_BY_TYPE, "default")
    for key in rope.values:
        if rope.has(key) and key not in (*_COMMON_KEYS, *_KEYS_BY_TYPE[kind]):
            raise rope.wrong(key, f"Shoal knows no such setting for RoPE of type {kind}")
    for fields in (rope, config):
        if fields.number("partial_rotary_factor", 1) != 1:
            raise fields.wrong("partial_rotary_factor", "Shoal rotates whole heads only")
    has_theta = next((fields for fields in (rope, config, saved) if fields.has("rope_theta")), config)
    return RopeConfig(has_theta.number("rope_theta", default_theta, above=1), _read_scaling(kind, rope, config))


def _read_scaling(kind: str, rope: Fields, config: Fields) -> Scaling | None:
    if kind == "default":
        if rope.number("factor", 1) != 1:
            raise rope.wrong("factor", "no `rope_type` says how to scale by it")
        return None
    stated = config.integer("max_position_embeddings")
    original = config.integer(_ORIGINAL, rope.integer(_ORIGINAL, stated))
    if kind == "linear":
        return LinearScaling(rope.number("factor"), original)
    if kind == "llama3":
        slow_turns = rope.number("low_freq_factor")
        return Llama3Scaling(
            rope.number("factor"), original, slow_turns, rope.number("high_freq_factor", above=slow_turns)
        )
    factor = rope.number("factor", stated / original)
    return YarnScaling(
        factor,
        original,
        slow_turns=rope.number("beta_slow", 1),
        fast_turns=rope.number("beta_fast", 32),
        truncate=rope.flag("truncate", True),
        magnitude=rope.number("attention_factor", _yarn_magnitude(rope, factor) * rope.number("attn_factor", 1)),
        latent_magnitude=_mscale(rope, "mscale_all_dim", factor) if rope.values.get("mscale_all_dim") else 1,
    )


def _yarn_magnitude(rope: Fields, factor: float) -> float:
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return _mscale(rope, "mscale", factor) / _mscale(rope, "mscale_all_dim", factor)
    return _mscale(rope, None, factor)


def _mscale(rope: Fields, key: str | None, factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1)) * (rope.number(key) if key else 1)
