"""A prompt's scores, a few at a time. All of a long prompt's, with their alternatives, take seconds to put together."""

from collections import deque
from collections.abc import Iterator

from shoal.v1.inference_pb2 import GenerateResponse
from shoal.v1.shard_pb2 import TokenScore
from shoal_router.output import Output

_PART_TOKENS = 32


def in_parts(scores: deque[TokenScore], output: Output) -> Iterator[GenerateResponse]:
    """Empties `scores`, which are for each token of the prompt but the first."""
    for start in range(1, len(scores) + 1, _PART_TOKENS):
        token_ids = output.request.prompt_ids[start : start + min(_PART_TOKENS, len(scores))]
        scored = [output.scored(token_id, scores.popleft()) for token_id in token_ids]
        yield GenerateResponse(index=output.index, prompt_logprobs=scored)


def is_prompt_scores(response: GenerateResponse) -> bool:
    """Whether it is such a part, which a client gets only together with the next response that is not."""
    # Reading a repeated field that is empty builds one, so that comes last.
    return not response.text and bool(response.prompt_logprobs)
