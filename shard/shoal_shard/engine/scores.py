"""Log-probabilities, in the rows that `Outcome.scores` describes."""

import torch
from torch import Tensor

from shoal.limits import MAX_TOP_LOGPROBS

# Prompt tokens go through the head this many at a time, so that a long prompt's logits never exist all at once.
SCORED_AT_ONCE = 128


def score_rows(logprobs: Tensor, tokens: Tensor) -> Tensor:
    top = logprobs.topk(min(MAX_TOP_LOGPROBS, logprobs.shape[1]))
    return torch.cat([logprobs.gather(1, tokens.long()[:, None]), top.indices.float(), top.values], dim=1)
