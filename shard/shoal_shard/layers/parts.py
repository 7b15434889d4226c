"""What layers are built from."""

from dataclasses import dataclass

import torch
from torch import nn

from shoal_kernels.interface import Kernels
from shoal_shard.parallel.group import Layout


@dataclass(frozen=True)
class Parts:
    """Everything about a launch that shapes a layer. Model files pass it on without looking inside."""

    kernels: Kernels
    layout: Layout
    dtype: torch.dtype
    device: torch.device
    context_length: int

    @property
    def split_unit(self) -> int:
        """Matrices are split in multiples of this many rows or columns, which keeps them aligned for tensor cores."""
        return 8

    def parameter(self, *shape: int) -> nn.Parameter:
        """Uninitialized until the loader fills it."""
        return nn.Parameter(torch.empty(shape, dtype=self.dtype, device=self.device), requires_grad=False)
