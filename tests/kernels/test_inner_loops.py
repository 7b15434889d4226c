"""What the hottest loops do in sm_90's machine code. This says nothing of how long they take."""

from collections import Counter

import pytest

from tests.kernels.compiler import run_compiler

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def loops():
    return {name: each | {"opcodes": Counter(each["opcodes"])} for name, each in run_compiler("loops").items()}


def test_no_loop_touches_spilled_registers(loops):
    assert [name for name, each in loops.items() if each["opcodes"]["LDL"] or each["opcodes"]["STL"]] == []


@pytest.mark.parametrize("name", ["int4 decode", "int4 prefill"])
def test_int4_waits_for_the_tensor_cores_once_in_a_step(loops, name):
    opcodes = loops[name]["opcodes"]
    assert opcodes["HGMMA"] >= 4 and opcodes["WARPGROUP.DEPBAR"] == 1


def test_two_programs_of_the_largest_int4_tile_share_a_multiprocessor(loops):
    assert loops["int4 prefill"]["registers"] <= 2**15


def test_fp8_loads_everything_ahead_and_stores_nothing(loops):
    opcodes = loops["fp8 prefill"]["opcodes"]
    assert (
        opcodes["QGMMA"] and opcodes["LDGSTS"]
    )  # LDGSTS copies to shared memory in the background. LDG is waited for.
    assert opcodes["LDG"] == opcodes["STS"] == opcodes["STSM"] == 0


@pytest.mark.parametrize("name", ["16 latent heads", "128 latent heads"])
def test_latent_decode_loads_one_block_of_keys_while_it_uses_another(loops, name):
    assert {"2x32x512xbf16", "3x32x512xbf16"} & set(loops[name]["buffers"])
    assert loops[name]["opcodes"]["LDG"] == 0


@pytest.mark.parametrize(("name", "heads"), [("128 latent heads", 64), ("128 latent heads, fp8", 32)])
def test_one_read_of_the_latents_serves_many_heads(loops, name, heads):
    assert f"{heads}x512xf32" in loops[name]["sums"]
