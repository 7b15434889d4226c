"""The simulated card keeps CUDA's and torch's rules. Those tests that can also run on a real card, do."""

import pytest
import torch

from tests.support.card.faults import CardFault
from tests.support.card.machine import CONTEXT_BYTES

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.gpu
MIB = 2**20


def ones(count=4):
    return torch.ones(count, device="cuda")


def captured(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def test_torch_still_checks_its_arguments():
    with pytest.raises(ValueError, match="specified index"):
        torch.cuda.set_device(torch.device("cuda"))
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(100)
    with pytest.raises(TypeError, match="numpy"):
        ones().numpy()
    with pytest.raises(RuntimeError, match="device"):
        ones() + torch.ones(4)
    with pytest.raises(RuntimeError, match="generator"):
        ones().uniform_(generator=torch.Generator())


def test_a_capture_runs_nothing_and_a_replay_reads_its_inputs_again():
    total, amount = ones(), ones()
    graph, doubled = captured(lambda: total.add_(amount) * 2)
    assert total.tolist() == [1] * 4
    amount.fill_(5)
    graph.replay()
    assert doubled.tolist() == [12] * 4


def test_graphs_that_share_a_pool_overwrite_each_other():
    x, pool = ones(), torch.cuda.graph_pool_handle()
    first, _ = captured(lambda: (x * 7).sum(), pool=pool)
    second, tripled = captured(lambda: x * 3, pool=pool)
    second.replay()
    first.replay()
    assert tripled.tolist() == [7] * 4


@pytest.mark.simulated_gpu
def test_memory_is_reserved_in_segments_and_kept_until_the_cache_is_emptied():
    def held():
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved() // MIB

    tensors = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (1, 3 * MIB, 3 * MIB, 21 * MIB)]
    assert held() == (512 + 28 * MIB, 2 + 20 + 22)  # A remainder of 1 MiB is not split off.
    del tensors[2:]
    assert held() == (512 + 3 * MIB, 44)
    torch.cuda.empty_cache()
    assert held()[1] == 22 and torch.cuda.mem_get_info() == (2**33 - CONTEXT_BYTES - 22 * MIB, 2**33)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**31, device="cuda")


@pytest.mark.simulated_gpu
def test_a_stream_must_wait_for_the_one_that_wrote_its_input():
    x, side = ones(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        with pytest.raises(CardFault, match="does not wait for another stream"):
            x + 1
        side.wait_stream(torch.cuda.default_stream())
        assert (x + 1).tolist() == [2] * 4


@triton.jit
def copy(source, target, WAIT: tl.constexpr = "first"):
    if WAIT == "first":
        tl.extra.cuda.gdc_wait()
    values = tl.load(source + tl.arange(0, 8))
    if WAIT == "between":
        tl.extra.cuda.gdc_wait()
    tl.store(target + tl.arange(0, 8), values)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("sizes", "wait", "fault"),
    [
        ((7, 8), "first", "reads from byte 0 to byte 28 of a storage of 28"),
        ((8, 7), "first", "writes from byte 0 to byte 28 of a storage of 28"),
        ((8, 8), "between", "reads what the kernel before it writes"),
        ((8, 8), "never", "writes before it has waited"),
    ],
)
def test_a_kernel_keeps_within_its_tensors_and_waits_in_time(sizes, wait, fault):
    target, source = ones(sizes[1]), ones(sizes[0])
    with pytest.raises(CardFault, match=fault):
        copy[(1,)](source, target, wait, launch_pdl=True)


@triton.jit
def collatz(steps, tickets, counter):
    """Every program takes a path of its own."""
    program = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    tl.store(tickets + program, tl.atomic_add(counter, 1))
    if program == 0:
        return
    value, count = program, 0
    while value > 1:
        value = value // 2 if value % 2 == 0 else 3 * value + 1
        count += 1
    for _ in range(program % 3):
        count += 1000
    tl.store(steps + program, count)


def test_programs_that_diverge_each_get_their_own_result():
    steps, tickets, counter = torch.full((3, 10), -1, dtype=torch.int32, device="cuda")
    collatz[(5, 2)](steps, tickets, counter)
    stopping_times = [0, 1, 7, 2, 5, 8, 16, 3, 19]  # OEIS A006577
    assert steps.tolist() == [-1, *(time + start % 3 * 1000 for start, time in enumerate(stopping_times, 1))]
    assert sorted(tickets.tolist()) == list(range(-1, 9))


@triton.jit
def square(x, out, PRECISION: tl.constexpr):
    places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + places, tl.dot(tl.load(x + places), tl.load(x + places), input_precision=PRECISION))


@pytest.mark.parametrize(("precision", "least", "most"), [("ieee", 0, 1e-6), ("tf32", 1e-4, 1e-2)])
def test_a_float32_product_is_coarse_unless_it_asks_not_to_be(precision, least, most):
    x, out = torch.rand(2, 16, 16, device="cuda")
    square[(1,)](x, out, precision)
    assert least <= (out / (x.double() @ x.double()) - 1).abs().max() < most


@pytest.mark.simulated_gpu
@pytest.mark.slow
def test_flashinfer_takes_only_the_arguments_that_the_real_package_does():
    flashinfer = pytest.importorskip("flashinfer")
    with pytest.raises(TypeError, match="use_tensor_cores"):
        flashinfer.BatchPrefillWithPagedKVCacheWrapper(ones(), use_tensor_cores=True)
    with pytest.raises(TypeError, match="last_page_len"):
        flashinfer.BatchDecodeWithPagedKVCacheWrapper(ones(), use_tensor_cores=True).plan(ones(), ones())
