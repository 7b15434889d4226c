"""Calls of torch that name a device or ask for one. Below this layer, torch takes every tensor for the CPU's."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.support.card.device import Cards
from tests.support.card.faults import CardFault, call_site
from tests.support.card.operations import CPU, device_of, is_pinned, pin, tensors_in

_PROPERTIES = {"device": lambda home: home.name, "is_cuda": lambda _: True, "is_cpu": lambda _: False}
_MOVES = {"to", "cpu", "cuda", "type_as"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self._device = torch.device(device)
        return self

    def __init__(self, device="cpu"):
        super().__init__()

    @property
    def device(self):
        return self._device


class Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name == "__get__":
            answer = _PROPERTIES.get(getattr(function.__self__, "__name__", ""))
            return answer(home) if answer and (home := device_of(arguments[0])) else function(*arguments)
        home = next(filter(None, map(device_of, tensors_in(arguments))), None)
        if name in _MOVES and isinstance(arguments[0], Tensor):
            return _move(name, *arguments, **options)
        if name == "is_pinned":
            return is_pinned(arguments[0])
        if name == "pin_memory":
            return _pinned(arguments[0].clone())
        if home and name in ("get_device", "record_stream"):
            return home.name.index if name == "get_device" else None
        if home and name == "__deepcopy__":  # Torch would copy the storage, which it takes for the CPU's.
            return arguments[0].clone()
        if home and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {home.name} device type tensor to numpy. Use Tensor.cpu() first.")
        if home and name in ("tolist", "__repr__"):
            Cards.active.refuse_in_capture("reading a tensor on the host")
            return function(_move("cpu", arguments[0]), **options)
        if name in ("__getitem__", "__setitem__"):  # Torch makes tensors of their lists and numbers on the host.
            return function(*arguments, **options)

        pinned, placement = options.pop("pin_memory", False), home
        if options.get("device") is not None and function is not torch.device:
            placement = _placement(options["device"])
            if placement != "cpu":
                options["device"] = CPU
        on_card = placement not in (None, "cpu")
        if (generator := options.get("generator")) is not None and on_card != (generator.device.type == "cuda"):
            raise CardFault(f"{name} has a generator for another device, {generator.device}, at {call_site()}")
        if on_card and name in _FROM_DATA:
            return _move("to", function(*arguments, **options), placement.name)
        result = _placed(placement, function, *arguments, **options)
        return _pinned(result) if pinned else result


def _placement(named):
    named = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    return Cards.active.device(named) if named.type == "cuda" else "cpu"


def _placed(placement, function, /, *arguments, **options):
    thread = Cards.active.thread
    before, thread.placement = thread.placement, placement
    try:
        return function(*arguments, **options)
    finally:
        thread.placement = before


def _pinned(tensor):
    if device_of(tensor):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return pin(tensor)


def _move(name, tensor, *arguments, copy=False, **options):
    if name in ("cpu", "cuda"):
        arguments = arguments or [options.pop("device", name)]
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
    home = device_of(tensor) or "cpu"
    if arguments and isinstance(arguments[0], Tensor) and device_of(arguments[0]):
        device = device_of(arguments[0]).name
    options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
    goal = home if device is None else _placement(device)
    if goal == home or device.type == "meta":
        return tensor.to(device=device if goal == "cpu" else None, copy=copy, **options)
    moved = _placed(goal, torch.empty_like, tensor, device=CPU, **options)
    if non_blocking and goal == "cpu":
        pin(moved)
    return moved.copy_(tensor, non_blocking)
