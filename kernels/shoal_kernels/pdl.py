# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
"""Programmatic dependent launch, by which a kernel starts while the one before it still runs. It needs sm_90.

A kernel joins the chain with the parameter `launch_pdl: tl.constexpr`. Triton takes a keyword of that name as the
launch's attribute too, so the attribute cannot be set without the wait being compiled in.

Every program of such a kernel calls `pdl_wait`, before any `return`. Until then it may read a model's weights and
nothing else. It may not write even to its own result: torch hands out a freed block again at once, so that memory may
be an input that the kernel before is still reading. A kernel ends only after its wait, so waiting for one kernel is
waiting for all before it. Kernels outside the chain start and finish in the stream's usual order.
"""

import triton.language as tl
from triton.language.extra import cuda

from shoal_kernels.jit import device_function


@device_function
def pdl_wait(PDL: tl.constexpr):
    """Waits for the kernel before, and then lets the next one start. In that order, only two ever share the card."""
    if PDL:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@device_function
def prefetch(pointers):
    """Starts these addresses on their way to the L2 cache, for loads that Triton will not begin before their loop."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)
