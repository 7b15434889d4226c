"""Times FlashInfer against Triton on steps of a few sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from shoal_kernels.attention import flashinfer, measure
from shoal_kernels.attention.choice import PHASES, Case, cases_to_measure
from shoal_kernels.attention.gpu import plan_triton
from shoal_kernels.interface import AttentionShape
from shoal_shard.config.capacity import Capacity
from shoal_shard.layers.parts import Parts
from shoal_shard.tuning.timing import Timing


def cases_within(capacity: Capacity) -> list[Case]:
    def cut(case: Case) -> Case:
        keys, requests = min(case.kv_length, capacity.context_length), min(case.requests, capacity.running_requests)
        return replace(case, requests=requests, query_length=min(case.query_length, keys), kv_length=keys)

    return list(dict.fromkeys(map(cut, cases_to_measure(capacity.prefill_tokens))))


def build_modules(shapes: Sequence[AttentionShape], parts: Parts, page_size: int) -> None:
    """Raises FlashInferError."""
    for shape in shapes:
        flashinfer.build(shape, _cache(shape, parts, 1, page_size), PHASES)


def time_backends(shapes: Sequence[AttentionShape], parts: Parts, capacity: Capacity) -> Iterator[tuple[Case, Timing]]:
    """Sums over the shapes. Raises ArithmeticError where the two libraries disagree."""
    library = flashinfer.FlashInferAttention(parts.device)
    for case in cases_within(capacity):
        pages = case.requests * capacity.pages_for(case.kv_length)
        times = [
            measure.compare(plan_triton, library.plan, case, shape, _cache(shape, parts, pages, capacity.page_size))
            for shape in shapes
        ]
        name = f"{case.phase} of {case.requests} x {case.query_length} on {case.kv_length} keys"
        yield case, Timing(name, *map(sum, zip(*times, strict=True)))


def _cache(shape: AttentionShape, parts: Parts, pages: int, page_size: int) -> torch.Tensor:
    return torch.zeros(2, pages, page_size, shape.kv_heads, shape.head_dim, dtype=parts.dtype, device=parts.device)
