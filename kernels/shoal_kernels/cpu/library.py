"""Calls the C with tensors, after holding each against the parameter that it is given for."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from shoal_kernels.cpu.compiler import SOURCES, build
from shoal_kernels.cpu.tape import Pool, Tape

Argument = Tensor | int | float | None

_EXPORTED = re.compile(r"^EXPORT (\w+)\(([^)]*)\)", re.MULTILINE)
_PARAMETER = re.compile(r"(\w+) (\*?)\w+(?:,|$)")
_NUMBERS = {"int64_t": c_int64, "float": c_float}
_ARRAYS = {"float": torch.float32, "int32_t": torch.int32, "int64_t": torch.int64, "void": torch.uint8}
_ARRAYS["Matrix"] = torch.int64


class Library:
    def __init__(self, dtype: torch.dtype, cache_folder: Path) -> None:
        self._c = build(dtype, cache_folder)
        self._tape: Tape | None = None
        self._dtypes: dict[str, list[torch.dtype | None]] = {}  # of each function's parameters; None for a number
        arrays = _ARRAYS | {"element": dtype}
        for name, declared in _EXPORTED.findall("".join(path.read_text() for path in SOURCES)):
            parameters = _PARAMETER.findall(declared)
            self._dtypes[name] = [arrays[kind] if pointer else None for kind, pointer in parameters]
            getattr(self._c, name).argtypes = [c_void_p if pointer else _NUMBERS[kind] for kind, pointer in parameters]
        self.panel_width = c_int64.in_dll(self._c, "panel_width").value

    def digest(self) -> str:
        return hashlib.sha256(Path(self._c._name).read_bytes()).hexdigest()

    def call(self, name: str, *arguments: Argument) -> None:
        function = getattr(self._c, name)
        values = [_value(each, dtype) for each, dtype in zip(arguments, self._dtypes[name], strict=True)]
        function(*values)
        if self._tape:
            self._tape.add_call(function, values, [each for each in arguments if isinstance(each, Tensor)])

    @contextmanager
    def recording(self, pool: Pool) -> Iterator[Tape]:
        """The work inside the `with` block runs, and goes on the tape too."""
        with Tape(pool, self._c.replay) as self._tape:
            try:
                yield self._tape
            finally:
                self._tape = None


def _value(argument: Argument, dtype: torch.dtype | None) -> float | None:
    """C would read any other type or layout as garbage."""
    if not isinstance(argument, Tensor):
        return argument
    if argument.dtype is not dtype or not argument.is_contiguous():
        found = f"{argument.dtype} with strides {argument.stride()}"
        raise TypeError(f"Expected a contiguous tensor of {dtype}, got {found}")
    return argument.data_ptr()
