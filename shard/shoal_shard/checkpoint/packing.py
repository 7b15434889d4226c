"""How a checkpoint's matrices are quantized, and what --quantization makes of that."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from shoal_shard.checkpoint import files
from shoal_shard.checkpoint.fields import Fields
from shoal_shard.checkpoint.quantization_keys import refuse_unknown_keys
from shoal_shard.errors import LaunchError

WIDEST_BLOCK = 128  # The kernels take groups and blocks of powers of two, up to this many inputs
NARROWEST_BLOCK = 16  # and down to this many.


@dataclass(frozen=True)
class Int4Form:
    method: str  # gptq or awq
    group_size: int | None  # None makes one group of all the inputs
    # Added to each word of stored zeros, and not to each nibble: a zero of 0 has borrowed from its neighbour.
    zeros_offset: int = 0
    act_order: bool = False
    on_load = False

    @property
    def split_unit(self) -> int:
        return self.group_size or WIDEST_BLOCK


@dataclass(frozen=True)
class Fp8Form:
    block_outputs: int = WIDEST_BLOCK
    block_inputs: int = WIDEST_BLOCK
    on_load: bool = False  # whether the files hold the matrix unquantized
    scales_divide: bool = False  # In DeepSeek's files `weight_scale_inv` multiplies, in spite of its name.
    method: str = "fp8"

    @property
    def split_unit(self) -> int:
        return math.lcm(self.block_outputs, self.block_inputs)


@dataclass(frozen=True)
class Int8Form:
    """The embedding and the head take this form too."""

    method = "int8"
    on_load = True
    group_size = split_unit = 32


Form = Int4Form | Fp8Form | Int8Form
MADE_ON_LOAD: dict[str | None, Form] = {"fp8": Fp8Form(on_load=True), "int8": Int8Form()}


@dataclass(frozen=True)
class Packing:
    """Which of a checkpoint's linear layers have the form. The files decide where they are at hand."""

    form: Form
    exempt: re.Pattern[str] | None = None  # the layers that the config leaves unquantized
    packed_in_files: frozenset[str] = field(default=frozenset(), repr=False)
    plain_in_files: frozenset[str] = field(default=frozenset(), repr=False)

    def form_of(self, layer: str, *, usually_packed: bool = True) -> Form | None:
        if layer in self.packed_in_files:
            return self.form
        if not usually_packed or layer in self.plain_in_files or (self.exempt and self.exempt.search(layer)):
            return None
        return self.form


def read_packing(config: Fields) -> Packing | None:
    for key in ("compression_config", "quantization"):
        if config.values.get(key):
            raise config.wrong(key, "Shoal reads only gptq, awq and fp8, from `quantization_config`")
    section = config.section("quantization_config")
    if not section.values:
        return None
    form = _READERS[section.choice("quant_method", _READERS)](section)
    section.choice("method", (form.method,), form.method)
    refuse_unknown_keys(section)
    if section.flag("lm_head"):
        raise section.wrong("lm_head", "Shoal does not read a quantized head")
    exempt = "|".join(map(re.escape, section.names(section.spelling("modules_to_not_convert", "ignored_layers"))))
    stored = [name.rpartition(".") for name in files.tensor_names(config.path.parent)]
    return Packing(
        form,
        re.compile(rf"(^|\.)({exempt})($|\.)") if exempt else None,
        frozenset(layer for layer, _, kind in stored if kind in ("qweight", "weight_scale_inv")),
        frozenset(layer for layer, _, kind in stored if kind == "weight"),
    )


def choose_packing(stored: Packing | None, flag: str | None) -> Packing | None:
    """`flag` is the value of --quantization. The int4 kernels are the same with `_marlin` and without."""
    if flag is None or (stored and stored.form.method == flag.removesuffix("_marlin")):
        return stored
    if stored is None and flag in MADE_ON_LOAD:
        return Packing(MADE_ON_LOAD[flag])
    plain = "not quantized, and only fp8 and int8 can be made on loading"
    found = f"quantized with {stored.form.method}" if stored else plain
    raise LaunchError(f"--quantization {flag} contradicts the checkpoint, which is {found}. Leave the flag out.")


def _gptq(section: Fields) -> Int4Form:
    version = section.choice(section.spelling("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    group_size = _int4_group_size(section)
    zeros_offset = 0x11111111 if version == "gptq" else 0
    return Int4Form("gptq", group_size, zeros_offset, section.flag("desc_act") and group_size is not None)


def _awq(section: Fields) -> Int4Form:
    section.choice(section.spelling("version", "format"), ("gemm", "GEMM"), "gemm")
    return Int4Form("awq", _int4_group_size(section))


def _int4_group_size(section: Fields) -> int | None:
    if section.integer(key := section.spelling("bits", "w_bit"), 4) != 4:
        raise section.wrong(key, "Shoal supports 4 bits")
    if "int" not in str(section.values.get("data_type") or "int"):
        raise section.wrong("data_type", "Shoal reads 4 bits as integers")
    size = section.integer(key := section.spelling("group_size", "q_group_size"), 128, least=-1)
    if size != -1 and (size == 0 or size % NARROWEST_BLOCK):
        raise section.wrong(key, f"it must be -1 or a positive multiple of {NARROWEST_BLOCK}")
    return None if size == -1 else size


def _fp8(section: Fields) -> Fp8Form:
    section.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    section.choice("weight_scale_method", ("block",), "block")
    semantics = section.choice("weight_scale_semantics", ("multiplier", "inverse"), "multiplier")  # GPTQModel's key
    section.choice("activation_scheme", ("dynamic",), "dynamic")
    block = section.integers("weight_block_size")
    if len(block) != 2 or any(size <= 0 or size % NARROWEST_BLOCK for size in block):
        raise section.wrong("weight_block_size", "Shoal reads FP8 in blocks, such as [128, 128]")
    return Fp8Form(block[0], block[1], scales_divide=semantics == "inverse")


_READERS: dict[str, Callable[[Fields], Form]] = {"gptq": _gptq, "awq": _awq, "fp8": _fp8}
