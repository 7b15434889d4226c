"""config.json, checked and in one spelling. Defaults are those of transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shoal_shard.checkpoint import experts, files
from shoal_shard.checkpoint.experts import ExpertsConfig
from shoal_shard.checkpoint.fields import Fields
from shoal_shard.checkpoint.packing import Packing, read_packing
from shoal_shard.checkpoint.rope import RopeConfig, YarnScaling, read_rope

NEXTN = "DeepseekV3ForCausalLMNextN"  # a draft layer that was exported from its model


@dataclass(frozen=True)
class LatentConfig:
    """The widths of multi-head latent attention. The rotated part of a query or key is `head_dim` wide."""

    query_rank: int | None  # None makes the queries with one matrix
    latent_dim: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0  # of what each block adds to the residual stream
    logits: float = 1.0


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    dtype: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # by layer: how many keys a query sees, or None for all
    attention_bias: bool
    mlp_bias: bool
    norm_eps: float
    rope: RopeConfig
    tied_head: bool
    max_context: int
    eos_token_ids: tuple[int, ...]
    attention_scale: float
    multipliers: Multipliers
    latent: LatentConfig | None
    experts: ExpertsConfig | None
    nextn_layers: int  # draft layers that may be stored after the model's own
    packing: Packing | None

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer not in self.experts.dense_layers


def _sliding_window(config: Fields) -> int | None:
    return None if config.is_null("sliding_window") else config.integer("sliding_window", 4096)


def _by_layer(config: Fields, layers: int, window: int | None, first_sliding: int = 0) -> tuple[int | None, ...]:
    if not config.has("layer_types"):
        return tuple(window if layer >= first_sliding else None for layer in range(layers))
    kinds = config.choices("layer_types", ("full_attention", "sliding_attention"))
    if len(kinds) != layers:
        raise config.wrong("layer_types", f"`num_hidden_layers` is {layers}")
    if window is None and "sliding_attention" in kinds:
        raise config.wrong("layer_types", "no sliding window is in use")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _no_windows(config: Fields, layers: int) -> tuple[int | None, ...]:
    context = config.integer("max_position_embeddings")
    if config.flag("use_sliding_window", True) and config.integer("sliding_window", context) < context:
        raise config.wrong("sliding_window", "this architecture has no window: remove the key, or name Mistral's")
    return _by_layer(config, layers, None)


def _mistral_windows(config: Fields, layers: int) -> tuple[int | None, ...]:
    return _by_layer(config, layers, _sliding_window(config))


def _qwen_windows(config: Fields, layers: int) -> tuple[int | None, ...]:
    window = _sliding_window(config) if config.flag("use_sliding_window") else None
    return _by_layer(config, layers, window, config.integer("max_window_layers", 28, least=0))


def _mixtral_windows(config: Fields, layers: int) -> tuple[int | None, ...]:
    return (_sliding_window(config) if config.has("sliding_window") else None,) * layers


def _qwen_moe_windows(config: Fields, layers: int) -> tuple[int | None, ...]:
    return (_sliding_window(config) if config.flag("use_sliding_window") else None,) * layers


@dataclass(frozen=True)
class _Dialect:
    """Where one family reads its config differently from the others."""

    windows: Callable[[Fields, int], tuple[int | None, ...]]
    experts: Callable[[Fields], ExpertsConfig] | None = None
    default_head_dim: int | None = None
    default_norm_eps: float = 1e-6
    default_theta: float = 10_000
    latent: bool = False
    multipliers: bool = False
    nextn: bool = False


ARCHITECTURES = {
    "LlamaForCausalLM": _Dialect(_no_windows),
    "MistralForCausalLM": _Dialect(_mistral_windows),
    "Qwen2ForCausalLM": _Dialect(_qwen_windows),
    "Qwen3ForCausalLM": _Dialect(_qwen_windows, default_head_dim=128),
    "MixtralForCausalLM": _Dialect(_mixtral_windows, experts.mixtral_experts, default_norm_eps=1e-5, default_theta=1e6),
    "Qwen3MoeForCausalLM": _Dialect(_qwen_moe_windows, experts.qwen_experts),
    "GraniteMoeForCausalLM": _Dialect(_no_windows, experts.mixtral_experts, multipliers=True),
    "DeepseekV2ForCausalLM": _Dialect(_no_windows, experts.deepseek_v2_experts, latent=True),
    "DeepseekV3ForCausalLM": _Dialect(_no_windows, experts.deepseek_v3_experts, latent=True, nextn=True),
    NEXTN: _Dialect(_no_windows, experts.deepseek_v3_experts, latent=True),
}

# Settings that would change the output if they were on, and that no layer here implements.
_UNIMPLEMENTED = (
    "attn_logit_softcapping",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "per_layer_config",
    "rope_interleaved",
    "use_mrope",
)


def read_config(folder: Path) -> ModelConfig:
    config = _read(folder / files.CONFIG)
    architecture = config.choices("architectures", ARCHITECTURES)[0]
    _refuse_unimplemented(config)
    dialect = ARCHITECTURES[architecture]
    vocab_size = config.integer("vocab_size")
    hidden_size = config.integer("hidden_size")
    layers = config.integer("num_hidden_layers")
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"it must divide `num_attention_heads`, which is {heads}")
    latent = _latent(config) if dialect.latent else None
    head_key = "qk_rope_head_dim" if latent else "head_dim"
    head_dim = config.integer(head_key, None if latent else dialect.default_head_dim or hidden_size // heads)
    if head_dim % 2:
        raise config.wrong(config.spelling(head_key, "hidden_size"), f"RoPE cannot pair up heads of width {head_dim}")
    rope = read_rope(config, dialect.default_theta)
    scale = _scale(head_dim, latent, rope)
    if dialect.multipliers and not config.is_null("attention_multiplier"):
        scale = config.number("attention_multiplier", 1)
    nextn_key = config.spelling("num_nextn_predict_layers", "num_mtp_layers")
    return ModelConfig(
        architecture=architecture,
        dtype=config.choice(config.spelling("dtype", "torch_dtype"), ("bfloat16", "float16", "float32"), "float32"),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=config.integer("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=dialect.windows(config, layers),
        attention_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        norm_eps=config.number("rms_norm_eps", dialect.default_norm_eps),
        rope=rope,
        tied_head=config.flag("tie_word_embeddings"),
        max_context=rope.context(config.integer("max_position_embeddings")),
        eos_token_ids=_eos_token_ids(folder, config, vocab_size),
        attention_scale=scale,
        multipliers=_multipliers(config) if dialect.multipliers else Multipliers(),
        latent=latent,
        experts=experts.as_stored(dialect.experts(config), folder) if dialect.experts else None,
        nextn_layers=config.integer(nextn_key, 1, least=0) if dialect.nextn else 0,
        packing=read_packing(folder, config),
    )


def _latent(config: Fields) -> LatentConfig:
    if config.flag("attention_bias"):
        raise config.wrong("attention_bias", "Shoal's latent attention has no biases")
    if not config.flag("rope_interleave", True):
        raise config.wrong("rope_interleave", "Shoal's latent attention rotates adjacent pairs")
    return LatentConfig(
        query_rank=None if config.is_null("q_lora_rank") else config.integer("q_lora_rank", 1536),
        latent_dim=config.integer("kv_lora_rank"),
        key_dim=config.integer("qk_nope_head_dim"),
        value_dim=config.integer("v_head_dim"),
    )


def _scale(head_dim: int, latent: LatentConfig | None, rope: RopeConfig) -> float:
    if latent is None:
        return float(head_dim**-0.5)
    magnitude = rope.scaling.latent_magnitude if isinstance(rope.scaling, YarnScaling) else 1
    return float((latent.key_dim + head_dim) ** -0.5 * magnitude**2)


def _multipliers(config: Fields) -> Multipliers:
    embedding, residual = config.number("embedding_multiplier", 1), config.number("residual_multiplier", 1)
    return Multipliers(embedding, residual, 1 / config.number("logits_scaling", 1))


def _read(path: Path) -> Fields:
    return Fields(path, files.read_json(path))


def _refuse_unimplemented(config: Fields) -> None:
    for key in _UNIMPLEMENTED:
        if config.values.get(key):
            raise config.wrong(key, "Shoal does not implement that")
    if not config.flag("is_causal", True):
        raise config.wrong("is_causal", "Shoal serves causal models only")
    config.choice("hidden_act", ("silu", "swish"), "silu")


def _eos_token_ids(folder: Path, config: Fields, vocab_size: int) -> tuple[int, ...]:
    ids = config.token_ids("eos_token_id")
    if files.GENERATION_CONFIG in files.names_in(folder):
        ids = ids + _read(folder / files.GENERATION_CONFIG).token_ids("eos_token_id")
    # An id outside the vocabulary can never be drawn, so leaving it out changes nothing.
    return tuple(dict.fromkeys(token for token in ids if 0 <= token < vocab_size))
