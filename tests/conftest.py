import os
from functools import cache

import pytest

# Tests run side by side, and so do the servers that they start. Thread pools that spin would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined.


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Maps a family to the folder of a small random checkpoint, made once."""
    from tests.support.models import save_small_model

    @cache
    def folder(family, **overrides):
        return save_small_model(family, tmp_path_factory.mktemp(family), **overrides)

    return folder


@pytest.fixture(scope="session")
def drafted(tmp_path_factory):
    from tests.support.drafts import Drafted

    return Drafted.save(tmp_path_factory.mktemp("drafted"))
