"""config.json, checked and in one spelling. Defaults are those of transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shoal_shard.checkpoint import files
from shoal_shard.checkpoint.fields import Fields
from shoal_shard.checkpoint.rope import RopeConfig, read_rope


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


def _sliding_window(config: Fields) -> int | None:
    """Null turns the window off, while leaving the key out does not."""
    return None if config.values.get("sliding_window", 0) is None else config.integer("sliding_window", 4096)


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


@dataclass(frozen=True)
class _Dialect:
    """Where one family reads its config differently from the others."""

    windows: Callable[[Fields, int], tuple[int | None, ...]]
    default_head_dim: int | None = None


ARCHITECTURES = {
    "LlamaForCausalLM": _Dialect(_no_windows),
    "MistralForCausalLM": _Dialect(_mistral_windows),
    "Qwen2ForCausalLM": _Dialect(_qwen_windows),
    "Qwen3ForCausalLM": _Dialect(_qwen_windows, default_head_dim=128),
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
    head_dim = config.integer("head_dim", dialect.default_head_dim or hidden_size // heads)
    if head_dim % 2:
        raise config.wrong(config.spelling("head_dim", "hidden_size"), f"RoPE cannot pair up heads of width {head_dim}")
    rope = read_rope(config)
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
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        tied_head=config.flag("tie_word_embeddings"),
        max_context=rope.context(config.integer("max_position_embeddings")),
        eos_token_ids=_eos_token_ids(folder, config, vocab_size),
    )


def _read(path: Path) -> Fields:
    return Fields(path, files.read_json(path))


def _refuse_unimplemented(config: Fields) -> None:
    for key in ("quantization_config", "compression_config", "quantization"):
        if config.values.get(key):
            raise config.wrong(key, "quantized checkpoints are not supported yet: use the unquantized model")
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
