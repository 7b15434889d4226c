"""Every test here runs on each instruction set that this processor has, by compiling without the better ones."""

import os
import platform
from functools import cache
from unittest.mock import patch

import pytest
import torch

from shoal_kernels.cpu import processor
from shoal_kernels.cpu.kernels import CpuKernels

# name: (the feature that makes it differ from the next, what to leave out)
X86_SETS = {
    "avx512-vnni-bf16": ("avx512_vnni", ""),
    "avx512": ("avx512f", "-mno-avx512vnni -mno-avx512bf16 -mno-avxvnni"),
    "avx-vnni": ("avx_vnni", "-mno-avx512f"),
    "avx2": ("avx2", "-mno-avx512f -mno-avxvnni"),
    "sse": ("sse2", "-mno-avx"),
}


def instruction_sets():
    if platform.machine() != "x86_64":
        return [pytest.param("", id="native")]
    held = [(name, flags) for name, (feature, flags) in X86_SETS.items() if feature in processor.features()]
    return [pytest.param(flags, id=name, marks=[pytest.mark.slow] * bool(at)) for at, (name, flags) in enumerate(held)]


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    @cache
    def folder(dtype, flags):
        path = tmp_path_factory.mktemp("compiled")
        with patch.dict(os.environ, CC=f"{os.environ.get('CC', 'cc')} {flags}"):
            assert CpuKernels(dtype, path).library, "these tests need a C compiler"
        return path

    return folder


@pytest.fixture(params=instruction_sets())
def instructions(request):
    return request.param


@pytest.fixture
def device():
    return torch.device("cpu")


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def kernels(dtype, instructions, compiled):
    return CpuKernels(dtype, compiled(dtype, instructions))


@pytest.fixture
def fused(kernels):
    return kernels


@pytest.fixture(autouse=True)
def three_threads():
    """No size divides evenly among them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)
