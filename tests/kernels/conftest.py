import pytest
import torch

from shoal_kernels.plain import PlainKernels


@pytest.fixture
def device(card):
    return torch.device("cuda", 0)


@pytest.fixture
def twin():
    return PlainKernels()


@pytest.fixture
def fused(card):
    from shoal_kernels.gpu import GpuKernels

    return GpuKernels()


@pytest.fixture
def fusing(fused):
    """The GPU set with all that is off by default, as far as the card allows."""
    return type(fused)(fused_projections=True, dependent_launch=torch.cuda.get_device_capability() >= (9, 0))


@pytest.fixture(params=["twin", "fused"])
def kernels(request, card):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def repeatable():
    torch.manual_seed(0)
