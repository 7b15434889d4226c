"""Picks the set of kernels for a device."""

import torch

from shoal_kernels.interface import Kernels
from shoal_kernels.plain import PlainKernels


def select_kernels(device: torch.device, plain: bool) -> Kernels:
    """Touches no device, so a memory plan may call it for a GPU that is not there."""
    if plain or device.type != "cuda":
        return PlainKernels()
    from shoal_kernels.gpu import GpuKernels  # Triton exists on Linux only.

    return GpuKernels()
