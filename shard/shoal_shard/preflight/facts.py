"""Gathers what the host checks look at. It imports no torch, and works without the shard's packages."""

import os
import platform
import re
import resource
import runpy
import shutil
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from shoal_shard.host.stored import cache_folder

if TYPE_CHECKING:
    from shoal_shard.host.nvml import Driver, Gpu


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: tuple[int, int] | None


@dataclass(frozen=True)
class HostFacts:
    python: str
    python_is_final: bool
    torch: TorchBuild | None
    driver: "Driver | None"
    gpus: "tuple[Gpu, ...]"  # those that CUDA will see
    c_compiler: str | None
    python_headers: bool
    flashinfer: bool
    nvcc: str | None
    cache: Path
    cache_writable: bool
    shm_free_bytes: int
    open_files: int


def gather_host_facts() -> HostFacts:
    driver, gpus = None, []
    if find_spec("pynvml") and find_spec("psutil"):
        from shoal_shard.host.nvml import read_driver, visible_gpus

        gpus = visible_gpus(driver := read_driver())
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]  # Triton's own order
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    cache = Path(os.environ.get("TRITON_CACHE_DIR") or cache_folder()).absolute()
    nearest = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))  # noqa: PTH110 (never raises)
    shm_free_bytes = 0
    with suppress(OSError):
        shm_free_bytes = shutil.disk_usage("/dev/shm").free
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return HostFacts(
        python=platform.python_version(),
        python_is_final=sys.version_info.releaselevel == "final",
        torch=_torch_build(),
        driver=driver,
        gpus=tuple(gpus),
        c_compiler=next(filter(None, map(shutil.which, compilers)), None),
        python_headers=Path(sysconfig.get_path("include"), "Python.h").exists(),
        flashinfer=find_spec("flashinfer") is not None,
        nvcc=shutil.which("nvcc") or shutil.which(f"{toolkit}/bin/nvcc"),
        cache=cache,
        cache_writable=nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK),
        shm_free_bytes=shm_free_bytes,
        open_files=sys.maxsize if open_files == resource.RLIM_INFINITY else open_files,
    )


def _torch_build() -> TorchBuild | None:
    """Read from torch's version.py, because importing torch takes seconds."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    cuda = re.match(r"(\d+)\.(\d+)", build["cuda"] or "")
    return TorchBuild(build["__version__"], (int(cuda[1]), int(cuda[2])) if cuda else None)
