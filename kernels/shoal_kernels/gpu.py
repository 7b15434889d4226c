"""The kernels for NVIDIA GPUs. Under TRITON_INTERPRET=1 they also run, slowly, on CPU tensors."""

from torch import Tensor

from shoal_kernels.attention import gpu as attention
from shoal_kernels.interface import AttentionBatch, AttentionShape, PlannedAttention, WorkLimits
from shoal_kernels.norm import gpu as norm
from shoal_kernels.rope import gpu as rope
from shoal_kernels.sampling import gpu as sampling
from shoal_kernels.sequels import gpu as sequels
from shoal_kernels.swiglu import gpu as activation


class GpuKernels:
    """Outside attention, an operation has one variant for each layer size, so any first step compiles it for good."""

    capturable_on_gpu = True
    warm_up_token_counts: tuple[int, ...] = ()

    rms_norm = staticmethod(norm.rms_norm)
    add_rms_norm = staticmethod(norm.add_rms_norm)
    swiglu = staticmethod(activation.swiglu)
    rope_and_store = staticmethod(rope.rope_and_store)
    find_sequels = staticmethod(sequels.find_sequels)
    sample = staticmethod(sampling.sample)

    def __init__(self) -> None:
        self._attention = attention.GpuAttention()

    def workspace_bytes(self, shape: AttentionShape, limits: WorkLimits) -> int:
        return attention.workspace_bytes(shape, limits) + sampling.workspace_bytes(limits)

    def warm_up(self, shape: AttentionShape, cache: Tensor, max_prefill_tokens: int) -> None:
        self._attention.warm_up(shape, cache, max_prefill_tokens)

    def plan_attention(self, batch: AttentionBatch, shape: AttentionShape, cache: Tensor) -> PlannedAttention:
        return self._attention.plan(batch, shape, cache)
