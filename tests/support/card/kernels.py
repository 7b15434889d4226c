"""Triton's driver for the card. Triton binds, specializes and compiles as ever, but stops at its first IR."""

from types import SimpleNamespace

import torch
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from tests.support.card.device import Cards
from tests.support.card.faults import CardFault, call_site
from tests.support.card.launch import Launch, pointer_to
from tests.support.card.operations import check_waited, device_of
from tests.support.card.programs import Kernel

_LARGEST_GRID = 2**31 - 1, 65535, 65535


class Driver:
    def get_current_device(self):
        """Triton keeps its kernels under this, and one process may see cards of several kinds in turn."""
        return Cards.active.machine.capability

    def get_current_stream(self, device):
        return Cards.active.device().stream

    def get_current_target(self):
        return GPUTarget("cuda", Cards.active.machine.capability, 32)

    def get_active_torch_device(self):
        return Cards.active.device().name

    def get_device_interface(self):
        return torch.cuda

    def get_empty_cache_for_benchmark(self):
        return torch.empty(1, device="cuda")

    def clear_cache(self, cache):
        cache.zero_()


class Compiled:
    """Takes the place of both `triton.compile` and what that returns."""

    function = packed_metadata = None

    def __init__(self, source, target, options):
        backend, context = make_backend(target), ir.context()
        options = backend.parse_options(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        hooks = backend.get_codegen_implementation(options), backend.get_module_map()
        module = backend.make_ttir(source.make_ir(target, options, *hooks, context), {}, options, target.arch)
        self.name, self.asm = source.name, {"ttir": module.str_nodebug()}
        self.metadata = SimpleNamespace(**vars(options), shared=0)
        self._signature, self._kernel = list(source.signature.values()), Kernel(self.asm["ttir"])
        if target.arch < 90 and "griddepcontrol" in self.asm["ttir"]:
            raise CardFault(f"{self.name} uses dependent launch, which needs sm_90")

    def launch_metadata(self, *_):
        return None

    def run(self, x, y, z, stream, function, packed_metadata, launch_metadata, on_enter, on_exit, *arguments):
        grid, values, storages = (x, y, z), [], []
        if any(not 0 <= size <= limit for size, limit in zip(grid, _LARGEST_GRID, strict=True)):
            raise CardFault(f"{self.name} is launched on a grid of {grid}, at {call_site()}")
        with torch._C.DisableTorchFunction():
            for value in _passed(self._signature, arguments):
                if isinstance(value, torch.Tensor):
                    if value.numel() and (home := device_of(value)) is not stream.owner:
                        where = home.name if home else value.device
                        raise CardFault(f"{self.name} on {stream.device} gets a tensor on {where}, at {call_site()}")
                    storage = value.untyped_storage()
                    value = pointer_to(len(storages), value.storage_offset() * value.itemsize)
                    storages.append((storage.data_ptr(), storage.nbytes()))
                values.append(value)
        addresses = {address for address, _ in storages}
        check_waited(self.name, stream.owner, addresses)
        if not Cards.active.machine.hollow:
            stream.submit(lambda stream: self._execute(stream, grid, storages, values), addresses)

    def _execute(self, stream, grid, storages, values):
        launch = Launch(self.name, grid, storages, self.metadata.launch_pdl)
        self._kernel.run(launch, values)
        if launch.read_early & stream.still_written():
            raise CardFault(f"{self.name} reads what the kernel before it writes, and has not yet waited for it")
        stream.note(self.name, launch.read, launch.written)
        Cards.active.counts[self.name] += 1
        if self.metadata.launch_pdl:
            Cards.active.pdl.add(self.name)
            Cards.active.read_early |= launch.read_early


def _passed(signature, arguments):
    """The arguments that were not compiled in."""
    for kind, value in zip(signature, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _passed(kind, value)
        elif kind != "constexpr":
            yield value
