"""Reads the text of Triton's IR, as it is before any GPU's layouts come into it."""

import re
from dataclasses import dataclass, field
from math import prod

import ml_dtypes
import numpy as np

# Integers have no sign in the IR. They are kept signed here, and an operation that wants them unsigned says so.
_DTYPES = {"i1": bool, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
_DTYPES |= {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
_DTYPES |= {"f8E4M3FN": ml_dtypes.float8_e4m3fn, "f8E5M2": ml_dtypes.float8_e5m2}
_TYPE = re.compile(rf"(?:tensor<((?:\d+x)+)|(?<![\w%]))(!tt\.ptr<)?({'|'.join(_DTYPES)})\b")
_VALUE = re.compile(r"%[\w#.-]+")
_LINE = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')


@dataclass(frozen=True)
class Type:
    shape: tuple
    dtype: np.dtype  # A pointer is an int64 address.
    pointee: np.dtype | None


@dataclass
class Block:
    arguments: list = field(default_factory=list)
    operations: list = field(default_factory=list)


@dataclass
class Operation:
    name: str
    results: list
    operands: list
    text: str  # all that follows the name
    regions: list = field(default_factory=list)  # each a dict of blocks by label, the entry first

    @property
    def types(self):
        """Those after the last colon. The result's comes last."""
        return read_types(self.text.rpartition(" : ")[2])

    def number(self, attribute):
        return int(re.search(rf"\b{attribute} = (-?\d+)", self.text)[1])

    def body(self, region=0):
        return next(iter(self.regions[region].values()))


def read_types(text):
    return [
        Type(
            tuple(map(int, sizes.split("x")[:-1])),
            np.dtype(np.int64 if pointer else _DTYPES[element]),
            np.dtype(_DTYPES[element]) if pointer else None,
        )
        for sizes, pointer, element in _TYPE.findall(text)
    ]


def value_names(text):
    return _VALUE.findall(text)


def largest_tensor(text):
    return max(prod(each.shape) for each in read_types(text))


def read_function(text):
    """The kernel of a module, whose device functions Triton has already inlined."""
    lines = (line.strip() for line in text.splitlines())
    module, _ = _read_region(lines)
    return module["entry"].operations[0].body().operations[0]


def _read_region(lines):
    """Returns the blocks, and the line that closed them."""
    blocks, label = {}, "entry"
    for line in lines:
        if line.startswith("}"):
            return blocks or {label: Block()}, line
        if line.startswith("^"):
            label = re.match(r"\^(\w+)", line)[1]
            blocks[label] = Block(value_names(line))
        elif line and not line.startswith("#"):  # which names an attribute
            blocks.setdefault(label, Block()).operations.append(_read_operation(line, lines))
    return blocks, ""


def _read_operation(line, lines):
    named, name, text = _LINE.match(line).groups()
    first, _, count = (named or "").partition(":")
    results = [f"{first}#{index}" for index in range(int(count))] if count else value_names(first)
    operation = Operation(name, results, value_names(re.sub(r'"[^"]*"', "", text)), text)
    while line.endswith("{"):
        region, line = _read_region(lines)
        operation.regions.append(region)
    if line.startswith("})"):
        operation.text += line
    return operation
