"""Compiles this folder's C for the processor at hand, and keeps the result for later starts."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

from shoal_kernels.cpu.processor import features

FLAGS = "-O3", "-fno-math-errno", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC"
DTYPE_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBFLOAT16",)}

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_COMPILE_TIMEOUT_S = 120
_CHECKSUM_BYTES = 32


class BuildError(Exception):
    """The library could not be compiled or loaded."""


def build(dtype: torch.dtype, cache_folder: Path) -> ctypes.CDLL:
    """PyTorch has already loaded an OpenMP runtime, whose threads the library then shares."""
    target = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = [target, *FLAGS, *DTYPE_FLAGS[dtype]]
    # One cache may serve machines with different processors.
    inputs = flags, sorted(features()), [source.read_text() for source in SOURCES]
    path = cache_folder / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]}.so"
    try:
        try:
            library = _load(path)
        except OSError:  # It is missing, or damaged.
            _compile(flags, path)
            library = _load(path)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise BuildError(str(error)) from error
    return library


def _load(path: Path) -> ctypes.CDLL:
    """Mapping a truncated library raises no error. It kills the process with SIGBUS."""
    contents = path.read_bytes()
    if contents[-_CHECKSUM_BYTES:] != _checksum(contents[:-_CHECKSUM_BYTES]):
        raise OSError(f"{path} is damaged")
    return ctypes.CDLL(str(path))


def _checksum(library: bytes) -> bytes:
    """It follows the library in its file, where the loader does not look, so that one rename publishes both."""
    return hashlib.sha256(library).digest()


def _compile(flags: list[str], path: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Ranks may compile at the same time, and none must load a file that another has half written.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        command = [*compiler, *flags, *(str(each) for each in SOURCES if each.suffix == ".c"), "-lm", "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_COMPILE_TIMEOUT_S)
        if result.returncode:
            raise BuildError(f"{shlex.join(compiler)} exited with {result.returncode}: {result.stderr.strip()[-500:]}")
        library = built.read_bytes()
        built.write_bytes(library + _checksum(library))
        built.replace(path)
