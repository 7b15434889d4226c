"""When kernels compile: from a cache on disk, while the weights load, and never once the shard is serving."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shoal_shard.layers.parts import Parts
from shoal_shard.memory.plan import MemoryPlan
from shoal_shard.models.causal_lm import CausalLM
from shoal_shard.models.nextn import NextN
from shoal_shard.preflight.facts import cache_folder

log = logging.getLogger(__name__)

_SCRATCH_TOKENS = 2**17  # as many keys as the largest case that the kernels time


def use_kernel_cache() -> None:
    """Must run before FlashInfer is imported. A folder that the user has chosen for either library stands."""
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
    os.environ.setdefault("FLASHINFER_WORKSPACE_BASE", str(cache_folder() / "flashinfer"))


def attention_warm_up(models: Sequence[CausalLM | NextN], parts: Parts, plan: MemoryPlan) -> Callable[[], None]:
    """Work for another thread, to be finished before the pool is made: its scratch cache borrows the pool's room."""
    capacity, device = plan.capacity, parts.device
    pages = min(plan.pages + 1, capacity.pages_for(_SCRATCH_TOKENS))
    caches = {attention: model.kv_shape for model in models for attention in model.attention_shapes}

    @torch.inference_mode()
    def work() -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Each thread has its own.
        for attention, shape in caches.items():
            size = (shape.parts, pages, capacity.page_size, shape.heads, shape.head_dim)
            cache = torch.zeros(size, dtype=shape.dtype, device=device)
            parts.kernels.warm_up(attention, cache, capacity.prefill_tokens, parts.dtype)

    return work


class LateCompilations:
    """Counts the kernels that Triton compiles, or loads from its cache, after warm-up. Each one stalls a step."""

    def __init__(self) -> None:
        self.count = 0

    def watch(self) -> None:
        from triton import knobs

        knobs.runtime.jit_post_compile_hook = self._compiled

    def _compiled(self, **event: Any) -> None:
        self.count += 1
        log.warning("A kernel was compiled while serving, which warm-up should have prevented: %s", event["repr"])
