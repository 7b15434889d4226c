"""config.json, as each family declares it. Shoal checks the keys that are there, and AutoConfig fills in the rest.

AutoConfig is shown only the declared keys. Given the whole file, it would take another model's sizes for those that
are missing, and refuse a checkpoint over a setting that only training reads.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Self, get_args

from shoal_shard.checkpoint import auto_config, files
from shoal_shard.checkpoint.fields import Fields
from shoal_shard.checkpoint.packing import Packing, read_packing
from shoal_shard.checkpoint.rope import longest_context, read_rope
from shoal_shard.errors import LaunchError
from shoal_shard.host.record import ask_transformers


@dataclass(frozen=True)
class Key:
    """Marks a field of a config as a key of the file, which has the field's name unless `spellings` are given."""

    read: Callable[[Fields, str], object] = Fields.integer
    required: bool = False
    null: object = ...  # what null stands for; `...` is the same as leaving the key out
    spellings: tuple[str, ...] = ()

    def value(self, file: Fields, name: str) -> Any:
        key = file.spelling(*self.spellings or [name])
        if self.required or file.has(key):
            return self.read(file, key)
        return self.null if file.is_null(key) else ...


Size = Annotated[int, Key(required=True)]
Integer = Annotated[int, Key()]
IntegerOrNull = Annotated[int | None, Key(null=None)]
Count = Annotated[int, Key(Fields.count)]
Number = Annotated[float, Key(Fields.number)]
Flag = Annotated[bool, Key(Fields.flag, null=False)]

# Settings that would change the output if they were on, and that no layer here implements.
_UNIMPLEMENTED = (
    "attn_logit_softcapping",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "per_layer_config",
    "rope_interleaved",
    "use_mrope",
)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What every family has, and all that the engine reads. A family's subclass adds its own keys."""

    model_type: ClassVar[str]  # transformers' name for the family. The file's own may be absent, or a fine-tuner's.
    latent_attention: ClassVar[bool] = False
    partial_rotary: ClassVar[bool] = False  # whether transformers heeds `partial_rotary_factor` in this family

    architecture: str
    dtype: str
    eos_token_ids: tuple[int, ...]
    packing: Packing | None
    rope_parameters: dict[str, Any]
    windows: tuple[int | None, ...]  # by layer: how many keys a query sees, or None for all
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Integer
    head_dim: Annotated[int, Key(Fields.paired)]
    max_position_embeddings: Size
    rms_norm_eps: Number
    tie_word_embeddings: Flag

    @classmethod
    def read(cls, architecture: str, file: Fields) -> Self:
        _refuse_unimplemented(file)
        file = cls.prepare(file)
        keys = {field.name: mark for field in fields(cls) for mark in get_args(field.type) if isinstance(mark, Key)}
        stated = {name: value for name, key in keys.items() if (value := key.value(file, name)) is not ...}
        stated.setdefault("num_key_value_heads", stated["num_attention_heads"])
        if isinstance(resolved := ask_transformers(auto_config.resolve, cls.model_type, stated), str):
            raise LaunchError(f"{file.path}: {resolved}")
        values = resolved | stated
        values["head_dim"] = values.get("head_dim") or values["hidden_size"] // values["num_attention_heads"]
        theta = values["rope_parameters"]["rope_theta"]
        config = cls(
            architecture=architecture,
            dtype=file.choice(file.spelling("dtype", "torch_dtype"), ("bfloat16", "float16", "float32"), "float32"),
            eos_token_ids=_eos_token_ids(file, values["vocab_size"]),
            packing=read_packing(file),
            rope_parameters=read_rope(file, theta, values["head_dim"], partial=cls.partial_rotary),
            windows=_windows(file, values),
            **{name: values[name] for name in keys.keys() & values.keys()},
        )
        config.check(file)
        return config

    @classmethod
    def prepare(cls, file: Fields) -> Fields:
        """Refuses what the family cannot do, and overrides the keys that it does not heed."""
        return file

    def check(self, file: Fields) -> None:
        """Refuses values that contradict each other."""
        if (heads := self.num_attention_heads) % self.num_key_value_heads:
            raise file.wrong("num_key_value_heads", f"it must divide `num_attention_heads`, which is {heads}")
        if self.rotary_dim % 2 or not self.rotary_dim:
            key = file.spelling("partial_rotary_factor", "hidden_size")
            raise file.wrong(key, f"RoPE cannot pair up {self.rotary_dim} values of a head")

    def first_layers(self, most: int) -> Self:
        return replace(self, num_hidden_layers=min(self.num_hidden_layers, most))

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rope_parameters["partial_rotary_factor"])

    @property
    def max_context(self) -> int:
        return longest_context(self.rope_parameters, self.max_position_embeddings)


@dataclass(frozen=True, kw_only=True)
class MoeConfig(ModelConfig):
    num_experts: Annotated[int, Key(required=True, spellings=("num_local_experts", "num_experts"))]
    num_experts_per_tok: Size
    fused_experts: bool = False  # stored as transformers holds them in memory, which `save_original_format=False` does

    @classmethod
    def read(cls, architecture: str, file: Fields) -> Self:
        fused = any(name.endswith(".experts.gate_up_proj") for name in files.tensor_names(file.path.parent))
        return replace(super().read(architecture, file), fused_experts=fused)

    def check(self, file: Fields) -> None:
        super().check(file)
        if self.num_experts_per_tok > self.num_experts:
            raise file.wrong("num_experts_per_tok", f"there are only {self.num_experts} experts")


def _refuse_unimplemented(file: Fields) -> None:
    for key in _UNIMPLEMENTED:
        if file.values.get(key):
            raise file.wrong(key, "Shoal does not implement that")
    if not file.flag("is_causal", True):
        raise file.wrong("is_causal", "Shoal serves causal models only")
    file.choice("hidden_act", ("silu", "swish"), "silu")


def _windows(file: Fields, values: dict[str, Any]) -> tuple[int | None, ...]:
    layers, context = values["num_hidden_layers"], values["max_position_embeddings"]
    window, kinds = values.get("sliding_window"), values.get("layer_types")
    ignored = "sliding_window" not in values and file.flag("use_sliding_window", True)
    if ignored and file.integer("sliding_window", context) < context:
        raise file.wrong("sliding_window", "this architecture has no window: remove the key, or name Mistral's")
    if file.has("layer_types"):
        kinds = file.choices("layer_types", ("full_attention", "sliding_attention"))
        if len(kinds) != layers:
            raise file.wrong("layer_types", f"`num_hidden_layers` is {layers}")
        if window is None and "sliding_attention" in kinds:
            raise file.wrong("layer_types", "no sliding window is in use")
    return tuple(None if kinds and kinds[layer] == "full_attention" else window for layer in range(layers))


def _eos_token_ids(file: Fields, vocab_size: int) -> tuple[int, ...]:
    ids, folder = file.token_ids("eos_token_id"), file.path.parent
    if files.GENERATION_CONFIG in files.names_in(folder):
        ids = ids + Fields.of(folder / files.GENERATION_CONFIG).token_ids("eos_token_id")
    # An id outside the vocabulary can never be drawn, so leaving it out changes nothing.
    return tuple(dict.fromkeys(token for token in ids if 0 <= token < vocab_size))
