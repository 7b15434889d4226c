"""OpenAI's response bodies, made from `GenerateResponse`s."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from shoal.v1.inference_pb2 import GenerateResponse, TokenLogprob, Usage
from shoal_router.model import ServedModel
from shoal_router.router import FINISH_REASONS

Json = dict[str, Any]

# JSON has no infinity; this is what OpenAI sends for a token that is all but impossible.
_LOWEST_LOGPROB = -9999.0


class Reply(ABC):
    """The answer to one request: either `whole` once, or `chunk` for each response in order."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: ServedModel, request_id: str, wants_logprobs: bool) -> None:
        self._tokenizer = model.tokenizer
        self._wants_logprobs = wants_logprobs
        self._head = {"id": request_id, "created": int(time.time()), "model": model.info.name}

    def whole(self, response: GenerateResponse) -> Json:
        choice = self._choice(response, streamed=False)
        return {**self._head, "object": self.whole_object, "choices": [choice], "usage": _usage(response.usage)}

    def chunk(self, response: GenerateResponse) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [self._choice(response, streamed=True)]}

    def usage_chunk(self, usage: Usage) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [], "usage": _usage(usage)}

    def _choice(self, response: GenerateResponse, streamed: bool) -> Json:
        return {
            "index": 0,
            **self._content(response.text, streamed),
            "logprobs": self._logprobs(response.logprobs) if self._wants_logprobs else None,
            "finish_reason": FINISH_REASONS.get(response.finish_reason),
        }

    def _token(self, scored: TokenLogprob) -> str:
        return scored.text if self._tokenizer else f"token_id:{scored.token_id}"

    @abstractmethod
    def _content(self, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    _text_offset = 0

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for scored in tokens:
            offsets.append(self._text_offset)
            self._text_offset += len(scored.text)
        return {
            "tokens": [self._token(scored) for scored in tokens],
            "token_logprobs": [_finite(scored.logprob) for scored in tokens],
            "top_logprobs": [self._top(scored) for scored in tokens],
            "text_offset": offsets,
        }

    def _top(self, scored: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for candidate in *scored.top, scored:  # Where two tokens have the same text, the likelier one stays.
            top.setdefault(self._token(candidate), _finite(candidate.logprob))
        return top


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _role_sent = False

    def _content(self, text: str, streamed: bool) -> Json:
        role = {} if self._role_sent else {"role": "assistant"}
        self._role_sent = True
        return {"delta" if streamed else "message": {**role, "content": text}}

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Json:
        entries = [self._entry(scored) | {"top_logprobs": list(map(self._entry, scored.top))} for scored in tokens]
        return {"content": entries}

    def _entry(self, scored: TokenLogprob) -> Json:
        piece = list(self._tokenizer.pieces[scored.token_id]) if self._tokenizer else None
        return {"token": self._token(scored), "logprob": _finite(scored.logprob), "bytes": piece}


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": usage.accepted_drafts,
            "rejected_prediction_tokens": usage.rejected_drafts,
        },
    }
