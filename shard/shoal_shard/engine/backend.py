"""Picks the dtype and the set of kernels. It touches no device, so a plan may ask about a GPU that is not there."""

import torch

from shoal_kernels.attention.choice import flashinfer_throughout, unsupported_reason
from shoal_kernels.cpu.kernels import CpuKernels
from shoal_kernels.cpu.library import DTYPE_FLAGS
from shoal_kernels.cpu.processor import multiplies_bfloat16
from shoal_kernels.interface import AttentionShape, Kernels
from shoal_kernels.plain import PlainKernels
from shoal_kernels.swapped import SwappedKernels
from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.config.settings import EngineSettings
from shoal_shard.config.split import split_heads
from shoal_shard.engine.tuning_table import UNTUNED, Tuning
from shoal_shard.errors import LaunchError
from shoal_shard.host.stored import cache_folder


def choose_dtype(settings: EngineSettings, config: ModelConfig, *, on_gpu: bool) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    if on_gpu:
        return config.dtype
    # Ranks must agree, and another node may have another processor.
    return "bfloat16" if config.dtype == "bfloat16" and settings.nnodes == 1 and multiplies_bfloat16() else "float32"


def select_kernels(settings: EngineSettings, dtype: torch.dtype, on_gpu: bool, tuning: Tuning = UNTUNED) -> Kernels:
    """The tuning's options are not looked at: `tuning.choice.with_options` has put them in the settings."""
    # A recording sees only PyTorch's operations.
    if settings.plain_kernels or (not on_gpu and (settings.record_cpu_graphs or dtype not in DTYPE_FLAGS)):
        return PlainKernels()
    tuned = _gpu_kernels(settings, tuning) if on_gpu else CpuKernels(dtype, cache_folder() / "cpu")
    return SwappedKernels(tuned, settings.plain_ops) if settings.plain_ops else tuned


def require_flashinfer(settings: EngineSettings, config: ModelConfig, dtype: torch.dtype) -> None:
    """Refuses a model that FlashInfer cannot serve on every rank. A draft that it cannot serve is left to Triton."""
    cache_dtype = dtype if settings.kv_cache_dtype == "auto" else torch.float8_e4m3fn
    for heads, kv_heads in split_heads(config.heads, config.kv_heads, settings.shard_ranks):
        shape = AttentionShape(heads.size, kv_heads.size, config.head_dim, config.attention_scale, None)
        if found := "latent attention" if config.latent else unsupported_reason(shape, cache_dtype):
            raise LaunchError(
                f"--attention-backend flashinfer cannot serve {found}. Leave the flag out, or give it `triton`."
            )


def _gpu_kernels(settings: EngineSettings, tuning: Tuning) -> Kernels:
    from shoal_kernels.gpu import GpuKernels  # Triton exists on Linux only.

    wins = {"triton": {}, "flashinfer": flashinfer_throughout(), None: tuning.flashinfer_wins}
    return GpuKernels(
        fused_projections=bool(settings.enable_fused_projections),
        dependent_launch=bool(settings.enable_dependent_launch),
        tiles=tuning.tiles,
        flashinfer_wins=wins[settings.attention_backend],
    )
