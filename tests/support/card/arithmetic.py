"""The operations of Triton's IR that touch no memory, in NumPy.

A value's first axis is the program, and the others are the IR's own. Any axis along which the value does not change may
have length one, so a broadcast costs nothing until an operation needs every element.
"""

import re

import ml_dtypes
import numpy as np
from scipy.special import erf

from tests.support.card.ttir import read_types


def whole(value, shape):
    return value if value.shape[1:] == shape else np.broadcast_to(value, (len(value), *shape))


def unsigned(value):
    return value.view(f"u{value.itemsize}")


def _on_unsigned(function):
    def apply(a, b):
        result = function(unsigned(a), unsigned(b))
        return result if result.dtype == bool else result.view(a.dtype)

    return apply


def _high_half(a, b):
    assert a.dtype == np.uint32, "the simulated card has umulhi for 32 bits only"
    return (a.astype(np.uint64) * b >> 32).astype(np.uint32)


_ELEMENTWISE = {
    **dict.fromkeys(("arith.addi", "arith.addf"), np.add),
    **dict.fromkeys(("arith.subi", "arith.subf"), np.subtract),
    **dict.fromkeys(("arith.muli", "arith.mulf"), np.multiply),
    **dict.fromkeys(("arith.divf", "tt.precise_divf"), np.divide),
    **dict.fromkeys(("arith.remsi", "arith.remf"), np.fmod),
    **dict.fromkeys(("arith.maxsi", "arith.maximumf"), np.maximum),
    **dict.fromkeys(("arith.minsi", "arith.minimumf"), np.minimum),
    **dict.fromkeys(("math.absi", "math.absf"), np.abs),
    **dict.fromkeys(("math.sqrt", "tt.precise_sqrt"), np.sqrt),
    **{f"math.{name}": getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "floor", "ceil")},
    "math.erf": erf,
    "math.rsqrt": lambda a: 1 / np.sqrt(a),
    "math.fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "arith.negf": np.negative,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,  # toward zero, as in C
    "arith.divui": _on_unsigned(np.floor_divide),
    "arith.remui": _on_unsigned(np.remainder),
    "arith.maxui": _on_unsigned(np.maximum),
    "arith.minui": _on_unsigned(np.minimum),
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _on_unsigned(np.right_shift),
    "tt.mulhiui": _on_unsigned(_high_half),
    "tt.clampf": lambda a, low, high: np.fmin(np.fmax(a, low), high),
    **dict.fromkeys(("tt.broadcast", "tt.int_to_ptr", "tt.ptr_to_int"), lambda a: a),
}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
_BUILDERS = {}


def function_for(operation):
    """A function from the operands to the result, or to a tuple of them. None if this is no such operation."""
    if operation.name in _BUILDERS:
        return _BUILDERS[operation.name](operation)
    return _ELEMENTWISE.get(operation.name)


def _builds(*names):
    return lambda builder: _BUILDERS.update(dict.fromkeys(names, builder))


def undefined(kind):
    """All ones, which is NaN or -1, so that nothing can come to rely on it."""
    return np.full(kind.dtype.itemsize, 255, np.uint8).view(kind.dtype).reshape((1,) * (1 + len(kind.shape)))


@_builds("ub.poison")
def _(operation):
    return lambda value=undefined(operation.types[-1]): value  # noqa: B008


@_builds("arith.constant")
def _(operation):
    literal = re.match(r" (?:dense<)?([^ >]+)", operation.text)[1]
    (kind,) = operation.types or read_types("i1")
    if literal.startswith("0x"):
        value = np.array(int(literal, 16), f"u{kind.dtype.itemsize}").view(kind.dtype)
    elif literal in ("true", "false"):
        value = np.array(literal == "true")
    else:
        value = np.array(int(literal) if kind.dtype.kind == "i" else float(literal)).astype(kind.dtype)
    value = value.reshape((1,) * (1 + len(kind.shape)))
    return lambda: value


@_builds("tt.make_range")
def _(operation):
    value = np.arange(operation.number("start"), operation.number("end"), dtype=np.int32)[None]
    return lambda: value


@_builds("arith.cmpi")
def _(operation):
    predicate = operation.text.split()[0].rstrip(",")
    compare = _COMPARISONS[predicate[-2:]]
    return _on_unsigned(compare) if predicate[0] == "u" else compare


@_builds("arith.cmpf")
def _(operation):
    predicate = operation.text.split()[0].rstrip(",")
    compare = _COMPARISONS[predicate[1:]]
    if (predicate[0] == "u") == (compare is np.not_equal):  # what NumPy makes of a NaN anyway
        return compare
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), predicate[0] == "u", compare(a, b))


@_builds("arith.select")
def _(operation):
    return lambda chosen, a, b: np.where(chosen.reshape(chosen.shape + (1,) * (a.ndim - chosen.ndim)), a, b)


@_builds("arith.extf", "arith.truncf", "arith.extsi", "arith.sitofp", "arith.fptosi", "arith.trunci")
def _(operation):
    source, target = (each.dtype for each in operation.types)
    if source.kind == "b":
        return lambda a: -a.astype(target)  # A bit that is set is its own sign.
    return (lambda a: (a & 1).astype(bool)) if target.kind == "b" else lambda a: a.astype(target)


@_builds("arith.extui", "arith.uitofp")
def _(operation):
    target = operation.types[-1].dtype
    return lambda a: unsigned(a).astype(target)


@_builds("arith.fptoui")
def _(operation):
    target = operation.types[-1].dtype
    return lambda a: a.astype(f"u{target.itemsize}").view(target)


@_builds("tt.fp_to_fp")
def _(operation):
    assert "rtz" not in operation.text, "the simulated card rounds only to nearest"
    target = operation.types[-1].dtype
    largest = float(ml_dtypes.finfo(target).max) if target.itemsize == 1 else np.inf  # Float8 saturates.
    return lambda a: a.astype(np.float32).clip(-largest, largest).astype(target)


@_builds("tt.bitcast", "arith.bitcast")
def _(operation):
    target = operation.types[-1].dtype
    return lambda a: a.view(target)


@_builds("tt.addptr")
def _(operation):
    size = np.int64(operation.types[0].pointee.itemsize)
    return lambda pointers, offsets: pointers + offsets * size


@_builds("tt.splat", "tt.unsplat")
def _(operation):
    ones = (1,) * len(operation.types[-1].shape) if operation.name == "tt.splat" else ()
    return lambda a: a.reshape(-1, *ones)


@_builds("tt.expand_dims")
def _(operation):
    index = (slice(None),) * (1 + operation.number("axis")) + (None,)
    return lambda a: a[index]


@_builds("tt.reshape")
def _(operation):
    source, target = operation.types
    return lambda a: whole(a, source.shape).reshape(len(a), *target.shape)


@_builds("tt.trans")
def _(operation):
    order = [0, *(1 + int(axis) for axis in re.search(r"array<i32: (.*?)>", operation.text)[1].split(","))]
    return lambda a: a.transpose(order)


@_builds("tt.split")
def _(operation):
    return lambda a: (a[..., 0], a[..., -1])


@_builds("tt.join")
def _(operation):
    return lambda a, b: np.stack(np.broadcast_arrays(a, b), -1)


@_builds("tt.gather")
def _(operation):
    shape, axis = operation.types[0].shape, 1 + int(re.search(r"axis = (\d+)", operation.text)[1])
    return lambda a, indices: np.take_along_axis(whole(a, shape), indices, axis)


@_builds("tt.dot")
def _(operation):
    left, right, result = operation.types
    coarse = left.dtype == np.float32 and re.search(r"inputPrecision = tf32\b", operation.text)
    working = np.promote_types(result.dtype, np.float32 if result.dtype.kind == "f" else np.int32)

    def operand(value, shape):
        value = whole(value, shape).astype(working)
        return (value.view(np.int32) & ~0x1FFF).view(working) if coarse else value  # TF32 drops 13 bits.

    return lambda a, b, total: (operand(a, left.shape) @ operand(b, right.shape) + total).astype(result.dtype)
