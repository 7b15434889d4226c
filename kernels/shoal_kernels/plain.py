"""The plain PyTorch kernels: the CPU's back end, and the twins that the GPU's kernels are tested against."""

from torch import Tensor

from shoal_kernels.attention import plain as attention
from shoal_kernels.interface import AttentionShape, WorkLimits
from shoal_kernels.norm import plain as norm
from shoal_kernels.rope import plain as rope
from shoal_kernels.sampling import plain as sampling
from shoal_kernels.swiglu import plain as activation


class PlainKernels:
    capturable_on_gpu = False

    rms_norm = staticmethod(norm.rms_norm)
    add_rms_norm = staticmethod(norm.add_rms_norm)
    swiglu = staticmethod(activation.swiglu)
    rope_and_store = staticmethod(rope.rope_and_store)
    plan_attention = staticmethod(attention.plan_attention)
    sample = staticmethod(sampling.sample)

    def workspace_bytes(self, shape: AttentionShape, limits: WorkLimits) -> int:
        return (
            rope.workspace_bytes(shape, limits)
            + attention.workspace_bytes(shape, limits)
            + sampling.workspace_bytes(limits)
        )

    def warm_up(self, shape: AttentionShape, cache: Tensor, max_prefill_tokens: int) -> None:
        """There is nothing to compile or choose."""
