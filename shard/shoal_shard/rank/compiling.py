"""When kernels compile: from a cache on disk, while the weights load, and never once the shard is serving."""

import logging
import os
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from shoal_kernels.interface import Draws, FlashInferError
from shoal_shard.config.capacity import Capacity
from shoal_shard.device.table import RowTable
from shoal_shard.errors import LaunchError
from shoal_shard.host.stored import cache_folder
from shoal_shard.layers.cache import paged
from shoal_shard.layers.parts import Parts
from shoal_shard.models.model import Model
from shoal_shard.scheduler.rows import PADDING_ROW, RowLayout

log = logging.getLogger(__name__)

_SCRATCH_TOKENS = 64  # as many keys as any batch that compiles a kernel


def use_kernel_cache() -> None:
    """Must run before FlashInfer is imported. A folder that the user has chosen for either library stands."""
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
    os.environ.setdefault("FLASHINFER_WORKSPACE_BASE", str(cache_folder() / "flashinfer"))
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Unset, 3.9 warns that 3.10 stops fusing multiply-adds.
    # FlashInfer runs `ninja` by name, and pip puts that in a folder that only an activated environment has on its path.
    folders, scripts = os.get_exec_path(), sysconfig.get_path("scripts")
    if scripts not in folders:
        os.environ["PATH"] = os.pathsep.join([*folders, scripts])


@torch.inference_mode()
def compile_early(models: Sequence[Model], parts: Parts, capacity: Capacity, vocab_size: int) -> None:
    """The slowest kernels to compile, which need no weights, and so can be left to another thread.

    One thread takes them all. Triton parses a kernel as it compiles, and in some releases of Python 3.11 and 3.12 two
    threads that parse at once fail now and then.
    """
    if parts.device.type == "cuda":
        torch.cuda.set_device(parts.device)  # Each thread has its own.
    _compile_attention(models, parts, capacity)
    _compile_sampling(parts, capacity, vocab_size)


def _compile_sampling(parts: Parts, capacity: Capacity, vocab_size: int) -> None:
    table = RowTable(RowLayout(replace(capacity, running_requests=1)), parts.device)
    rows = torch.full((1,), PADDING_ROW, dtype=torch.int32, device=parts.device)
    logits = torch.zeros(1, vocab_size, dtype=torch.float32, device=parts.device)
    parts.kernels.sample(logits, table.sampling, Draws(rows, positions=torch.ones_like(rows)))


def _compile_attention(models: Sequence[Model], parts: Parts, capacity: Capacity) -> None:
    for shape, kv in {kv.attention: kv for model in models for kv in paged(model.caches)}.items():
        size = kv.token_shape[0], capacity.pages_for(_SCRATCH_TOKENS), capacity.page_size, *kv.token_shape[1:]
        try:
            parts.kernels.warm_up(shape, torch.zeros(size, dtype=kv.dtype, device=parts.device), parts.dtype)
        except FlashInferError as error:
            raise LaunchError(
                f"FlashInfer could not be built. --attention-backend triton serves without it. Its error:\n{error}"
            ) from error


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
