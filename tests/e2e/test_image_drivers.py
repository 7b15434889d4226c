"""The CUDA 12 image starts on every driver that the docs and the preflight check accept."""

import re
from pathlib import Path

import pytest

DOCKERFILE = (Path(__file__).parents[2] / "Dockerfile").read_text()
STAGE = re.search(r"^FROM \S+ AS cuda-12\n(.*?)^FROM", DOCKERFILE, re.M | re.S)[1]
# From the CUDA toolkit's release notes.
CUDA_OF_DRIVER = {520: (11, 8), 525: (12, 0), 535: (12, 2), 545: (12, 3), 560: (12, 6), 580: (13, 0)}


@pytest.mark.parametrize("driver", CUDA_OF_DRIVER)
def test_the_container_toolkit_admits_drivers_from_525_whatever_the_cards_brand(driver):
    required = re.search(r'^ENV .*NVIDIA_REQUIRE_CUDA="cuda>=(\d+)\.(\d+)"', STAGE, re.M)
    assert required, "the base image's own rule would apply, which asks a GeForce card for driver 560"
    assert (CUDA_OF_DRIVER[driver] >= tuple(map(int, required.groups()))) == (driver >= 525)


def test_the_hosts_driver_library_is_not_replaced():
    assert "\nRUN rm -rf /usr/local/cuda/compat\n" in STAGE
