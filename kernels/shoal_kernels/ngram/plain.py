import torch
from torch import Tensor

from shoal_kernels.opaque import opaque

LONGEST_MATCH = 8


@opaque
def ngram_lookup(tokens: Tensor, rows: Tensor, ends: Tensor, count: int) -> Tensor:
    found = [_best(tokens[row, : end + 1], count) for row, end in zip(rows.tolist(), ends.tolist(), strict=True)]
    return torch.tensor(found, dtype=torch.int32, device=ends.device).view(len(ends), count)


def _best(history: Tensor, count: int) -> list[int]:
    end = len(history) - 1
    candidates = (history[:end] == history[end]).nonzero()[:, 0] + 1
    behind = torch.arange(min(LONGEST_MATCH, end), device=history.device)
    before = candidates[:, None] - 1 - behind
    matches = ((before >= 0) & (history[before] == history[end - behind])).cumprod(1).sum(1)
    priorities, continuations = matches * len(history) + candidates, history[candidates]
    best: list[int] = []
    while len(best) < count and len(priorities):
        best.append(int(priorities.max()) % len(history))
        differ = continuations != history[best[-1]]
        priorities, continuations = priorities[differ], continuations[differ]
    return best + [end] * (count - len(best))
