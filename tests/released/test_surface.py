"""A program that was written against the last release still works."""

from pathlib import Path

import pytest

from tests.released import surface

RELEASED = Path(__file__).with_name("surface.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("kinds", "listed"),
    [
        (("rpc", "field", "enum"), surface.protos),
        ("flag", surface.flags),
        ("route", surface.routes),
        ("metric", surface.metrics),
        ("python", surface.python),
    ],
    ids=["protos", "flags", "routes", "metrics", "python"],
)
def test_nothing_that_was_released_is_gone(kinds, listed):
    released = {line for line in RELEASED if line.startswith(kinds)}
    assert released and sorted(released - set(listed())) == []
