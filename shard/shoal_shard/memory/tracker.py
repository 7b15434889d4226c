"""Counts the bytes that code allocates on the meta device.

Torch's own meta kernels are mostly Python. They are slow, and the first call imports the compiler, which takes as long
as importing torch. So the shapes of results are found without them, and they run only for what nothing here knows.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

META = torch.device("meta")


def _empty(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=META)


def _elementwise(op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """The result's type is what the host makes of single elements."""
    elements = [torch.ones([1] * each.dim(), dtype=each.dtype) if torch.is_tensor(each) else each for each in args]
    shape = torch.broadcast_tensors(*filter(torch.is_tensor, args))[0].shape
    return _empty(*shape, dtype=op(*elements, **kwargs).dtype)


# For the operations that a step uses and that no general rule covers. With the last two, a collective needs no peers.
_RESULTS: Mapping[str, Callable[..., Tensor]] = {
    "arange": lambda *bounds, dtype=torch.int64, **_: _empty(len(range(*bounds)), dtype=dtype),
    "floor_divide": partial(_elementwise, torch.floor_divide),
    "index_select": lambda x, dim, index: x.new_empty(*x.shape[:dim], len(index), *x.shape[dim:][1:]),
    "searchsorted": lambda edges, values, **_: _empty(*values.shape, dtype=torch.int64),
    "all_gather_into_tensor": lambda x, ranks, group: x.new_empty(ranks * len(x), *x.shape[1:]),
    "wait_tensor": lambda x: x,
}


class MemoryTracker(TorchDispatchMode):
    """Follows each meta tensor that is allocated inside its `with` block, until it is freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak_bytes = 0
        self._live: WeakSet[torch.UntypedStorage] = WeakSet()

    @property
    def live_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._live)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To be skipped, it would have to be imported.

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _on_meta([*args, *kwargs.values()]):
            return op(*args, **kwargs)
        if key := _composite_key(op):
            with self:
                return op._op_dk(key, *args, **kwargs)
        result = _meta_kernel(op)(*args, **kwargs)
        if not (op.is_view or op._schema.is_mutable):
            results = result if isinstance(result, tuple | list) else [result]
            self._live |= {each.untyped_storage() for each in results if _on_meta(each) and each is not args[0]}
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result


@cache
def _composite_key(op: OpOverload) -> DispatchKey | None:
    """Where `op` has a kernel in C++ that only calls other operations, such as `empty` and its own `out=` form."""
    keys = [DispatchKey.CompositeImplicitAutograd]
    if _meta_kernel(op) is op and not op.is_view:
        keys += DispatchKey.CompositeExplicitAutogradNonFunctional, DispatchKey.CompositeExplicitAutograd
    return next((key for key in keys if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)), None)


@cache
def _meta_kernel(op: OpOverload) -> Callable[..., Any]:
    if op._schema.is_mutable:
        return op if torch.Tag.inplace_view in op.tags else partial(_written, op)
    return partial(_elementwise, op) if torch.Tag.pointwise in op.tags else _RESULTS.get(op._opname, op)


def _written(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """There is nothing to write, unless an `out` has yet to be given its size."""
    outs = tuple(kwargs[each.name] for each in op._schema.arguments if each.is_out)
    if any(each.shape == (0,) for each in outs):
        return op(*args, **kwargs)
    return outs if len(outs) > 1 else (outs or args)[0]


def _on_meta(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_on_meta, value))
    return value.is_meta if isinstance(value, Tensor) else value == META
