# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
import triton.language as tl
from torch import Tensor

from shoal_kernels.jit import kernel
from shoal_kernels.ngram.plain import LONGEST_MATCH

BLOCK_TOKENS = 2048

_INDICES = tl.constexpr(1 << 27)  # A priority is the match length times this, plus the index.


def ngram_lookup(tokens: Tensor, rows: Tensor, ends: Tensor, count: int) -> Tensor:
    out = ends.new_empty(len(ends), count)
    _ngram_lookup[(len(ends),)](
        tokens, tokens.stride(0), rows, ends, out, count, LONGEST_MATCH, BLOCK_TOKENS, num_warps=8
    )
    return out


@kernel()
def _ngram_lookup(tokens, tokens_stride, rows, ends, out, count, LONGEST: tl.constexpr, BLOCK: tl.constexpr):
    """Scans the history once for each result."""
    request = tl.program_id(0)
    history, end = tokens + tl.load(rows + request).to(tl.int64) * tokens_stride, tl.load(ends + request)
    out += request * count
    last = end  # drops to 0 once the candidates have run out
    for rank in range(count):
        priorities = tl.zeros([BLOCK], tl.int32)
        for first in range(1, last + 1, BLOCK):
            index = first + tl.arange(0, BLOCK)
            matching = index <= end
            continuation = tl.load(history + index, mask=matching, other=0)
            for earlier in range(rank):
                matching &= continuation != tl.load(history + tl.load(out + earlier, volatile=True))
            length = tl.zeros([BLOCK], tl.int32)
            for behind in tl.static_range(LONGEST):
                matching &= index > behind
                wanted = tl.load(history + tl.maximum(end - behind, 0))
                matching &= tl.load(history + index - 1 - behind, mask=matching, other=0) == wanted
                length += matching.to(tl.int32)
            priorities = tl.maximum(priorities, tl.where(length > 0, length * _INDICES + index, 0))
        best = tl.max(priorities)
        tl.store(out + rank, tl.where(best > 0, best % _INDICES, end))
        last = tl.where(best > 0, end, 0)
        tl.debug_barrier()  # One thread stored what all of them read next.
