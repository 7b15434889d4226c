"""Made-up batches, on which warm-up compiles the attention libraries, and tuning compares and times them."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from shoal_kernels.attention.choice import Case, Phase
from shoal_kernels.attention.decode import ROW_TILES
from shoal_kernels.attention.flash import AttendInto
from shoal_kernels.interface import AttentionBatch, AttentionShape, Tree
from shoal_kernels.jit import ceil_div

Planner = Callable[[Phase, AttentionBatch, AttentionShape, Tensor], AttendInto]

LAYERS = 24  # A plan is paid for once in a step, and shared by about this many layers.
REPEATS = 5
TOLERANCE = 0.03  # several times bfloat16's rounding, and far below the effect of a wrong mask or page


def make_batch(case: Case, cache: Tensor) -> AttentionBatch:
    """Fills the pages that it uses with random values. In a small cache, requests share pages."""
    pages_each = ceil_div(case.kv_length, cache.shape[2])
    pages = min(cache.shape[1], case.requests * pages_each)
    if cache.dtype != torch.float8_e4m3fn:  # Torch draws no float8, and such a cache is never timed.
        cache[:, :pages].normal_()

    def count(stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=cache.device)

    decoding = case.phase == "decode"
    kv_lengths = (case.kv_length,) * case.requests
    return AttentionBatch(
        query_starts=count(case.requests + 1) * case.query_length,
        kv_lengths=torch.full_like(count(case.requests), case.kv_length),
        rows=count(case.requests),
        page_table=(count(case.requests * pages_each) % pages).view(pages_each, -1).T.contiguous(),
        positions=(count(case.query_length) + case.kv_length - case.query_length).repeat(case.requests),
        tree=None,
        decode_requests=case.requests if decoding else 0,
        decode_width=case.query_length if decoding else 1,
        max_kv_length=case.kv_length,
        prefill_query_lengths=() if decoding else (case.query_length,) * case.requests,
        prefill_kv_lengths=() if decoding else kv_lengths,
        decode_kv_lengths=kv_lengths if decoding else None,
    )


def decode_variants(cache: Tensor) -> Iterator[AttentionBatch]:
    """Between them, these reach each tile height with and without a tree, and each merge width."""
    for width in (1, ROW_TILES[0] + 1):
        batch = make_batch(Case("decode", 1, width, width), cache)
        yield batch
        yield replace(batch, tree=Tree(batch.kv_lengths, batch.positions.long()))
    # The bound on the length decides how many splits a lone request gets.
    lone = make_batch(Case("decode", 1, 1, 1), cache)
    for bound in (32, 128, 256, 1024, 4096):
        yield replace(lone, max_kv_length=bound)


def make_queries(batch: AttentionBatch, shape: AttentionShape, cache: Tensor) -> Tensor:
    return cache.new_empty(len(batch.positions), shape.heads, shape.head_dim).normal_()


def cross_check(triton: Planner, flashinfer: Planner, case: Case, shape: AttentionShape, cache: Tensor) -> None:
    batch = make_batch(case, cache)
    queries = make_queries(batch, shape, cache)
    ours, theirs = torch.zeros_like(queries), torch.zeros_like(queries)
    triton(case.phase, batch, shape, cache)(queries, cache, ours)
    flashinfer(case.phase, batch, shape, cache)(queries, cache, theirs)
    error = float(theirs.sub_(ours).norm(dtype=torch.float32) / ours.norm(dtype=torch.float32))
    if not error <= TOLERANCE:  # NaN fails too.
        raise ArithmeticError(f"FlashInfer and Triton differ by {error:.1%} on {case}")


def compare(triton: Planner, flashinfer: Planner, case: Case, shape: AttentionShape, cache: Tensor) -> list[float]:
    """Each one's wall time per layer, with the host's share of planning and launching, as in a step outside a graph."""
    cross_check(triton, flashinfer, case, shape, cache)
    batch = make_batch(case, cache)
    queries = make_queries(batch, shape, cache)
    out = torch.empty_like(queries)
    device = torch.get_device_module(cache.device)

    def step_s(planner: Planner) -> float:
        device.synchronize()
        start = time.perf_counter()
        attend = planner(case.phase, batch, shape, cache)
        for _ in range(LAYERS):
            attend(queries, cache, out)
        device.synchronize()
        return time.perf_counter() - start

    # Taking turns spreads any change in the card's clock over both.
    times = [(step_s(triton), step_s(flashinfer)) for _ in range(REPEATS)]
    return [statistics.median(each) / LAYERS for each in zip(*times, strict=True)]
