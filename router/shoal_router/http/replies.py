"""OpenAI's response bodies, made from `GenerateResponse`s."""

import codecs
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

from shoal.v1.common_pb2 import FINISH_REASON_STOP
from shoal.v1.inference_pb2 import GenerateRequest, GenerateResponse, TokenLogprob, ToolCall, Usage
from shoal_router.chat import Json
from shoal_router.http.openai import OpenAiBody
from shoal_router.model import ServedModel
from shoal_router.router import FINISH_REASONS
from shoal_router.text.detokenizer import Detokenizer

# JSON has no infinity; this is what OpenAI sends for a token that is all but impossible.
_LOWEST_LOGPROB = -9999.0


class Reply(ABC):
    """The answer to one request: either `whole` once, or `chunks` of each response, between the first and last ones."""

    def __init__(self, model: ServedModel, request_id: str, asked: GenerateRequest) -> None:
        self._tokenizer, self._request_id, self._asked = model.tokenizer, request_id, asked
        self._head = {"id": request_id, "created": int(time.time()), "model": model.info.name}

    @abstractmethod
    def whole(self, choices: Sequence[GenerateResponse]) -> Json | list[Json]: ...

    @abstractmethod
    def chunks(self, response: GenerateResponse) -> list[Json]: ...

    def first_chunks(self) -> list[Json]:
        return []

    def last_chunks(self) -> list[Json]:
        return []

    def _token(self, token_id: int) -> str:
        return self._tokenizer.token_text(token_id) if self._tokenizer else f"token_id:{token_id}"


class OpenAiReply(Reply):
    whole_object: str
    chunk_object: str

    def __init__(self, model: ServedModel, request_id: str, asked: GenerateRequest, body: OpenAiBody) -> None:
        super().__init__(model, request_id, asked)
        self._usage_chunk = body.wants_usage_event
        self._usage = Usage()
        self._calling: set[int] = set()  # These two are by choice.
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def whole(self, choices: Sequence[GenerateResponse]) -> Json:
        made = [self._choice(response, streamed=False) for response in choices]
        return {**self._head, "object": self.whole_object, "choices": made, "usage": _usage(self._usage)}

    def chunks(self, response: GenerateResponse) -> list[Json]:
        choice = self._choice(response, streamed=True)
        if response.tool_calls and response.finish_reason:
            # OpenAI's client never announces a call as done if it begins in the chunk that ends its choice.
            ending: Json = choice | {"delta": {}, "logprobs": None}
            return [self._chunk(choice | {"finish_reason": None}), self._chunk(ending)]
        return [self._chunk(choice)]

    def last_chunks(self) -> list[Json]:
        return [self._chunk() | {"usage": _usage(self._usage)}] if self._usage_chunk else []

    def _chunk(self, *choices: Json) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices}

    def _choice(self, response: GenerateResponse, streamed: bool) -> Json:
        index, reason = response.index, None
        choice = {"index": index, **self._content(response, streamed)}
        if response.finish_reason:
            self._count(response)
            has_called = index in self._calling and response.finish_reason == FINISH_REASON_STOP
            has_called &= not response.unfinished_call
            reason = "tool_calls" if has_called else FINISH_REASONS[response.finish_reason]
        choice["finish_reason"] = reason
        return choice

    def _count(self, response: GenerateResponse) -> None:
        total, usage = self._usage, response.usage
        if response.index % (self._asked.n or 1) == 0:  # A prompt counts once, however many choices it has.
            total.prompt_tokens += usage.prompt_tokens
            total.cached_tokens += usage.cached_tokens
        total.completion_tokens += usage.completion_tokens
        total.reasoning_tokens += usage.reasoning_tokens
        total.accepted_drafts += usage.accepted_drafts
        total.rejected_drafts += usage.rejected_drafts

    @abstractmethod
    def _content(self, response: GenerateResponse, streamed: bool) -> Json: ...


class _Offsets:
    """Where each token starts in a choice's text. The tokens of one character all start at that character."""

    def __init__(self) -> None:
        self.length = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, piece: bytes) -> int:
        start = self.length
        self.length += len(self._decoder.decode(piece))
        return start


class CompletionReply(OpenAiReply):
    whole_object = chunk_object = "text_completion"

    def _content(self, response: GenerateResponse, streamed: bool) -> Json:
        echo, starts = self._echo(response) if self._asked.echo and response.prompt_token_ids else ("", [])
        if not self._asked.sampling.logprobs:
            return {"text": echo + response.text, "logprobs": None}
        offsets, tokenizer = self._offsets[response.index], self._tokenizer
        offsets.length += len(echo)
        starts += [offsets.add(tokenizer.visible_pieces[id_] if tokenizer else b"") for id_ in response.token_ids]
        scored = [*response.prompt_logprobs, *response.logprobs]
        unscored = [None] if response.prompt_token_ids else []  # Nothing comes before the first token.
        logprobs = {
            "tokens": list(map(self._token, [*response.prompt_token_ids, *response.token_ids])),
            "token_logprobs": [*unscored, *(finite(each.logprob) for each in scored)],
            "top_logprobs": [*unscored, *map(self._top, scored)],
            "text_offset": starts,
        }
        return {"text": echo + response.text, "logprobs": logprobs}

    def _echo(self, response: GenerateResponse) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens starts in it."""
        token_ids, tokenizer, asked = response.prompt_token_ids, self._tokenizer, self._asked
        if tokenizer is None:
            return "", [0] * len(token_ids)
        sent = asked.batch[response.index // (asked.n or 1)].text if asked.batch else asked.prompt
        was_text = bool(sent) or asked.HasField("prompt")
        # A BOS that the tokenizer added is no part of the text that was sent.
        added = (
            was_text and not tokenizer.visible_pieces[token_ids[0]] and not sent.startswith(self._token(token_ids[0]))
        )
        detokenizer = Detokenizer(tokenizer, pieces=tokenizer.pieces)
        parts = [""] * added + list(map(detokenizer.add, token_ids[added:]))
        text = sent if was_text else "".join(parts)
        return text, [min(start, len(text)) for start in accumulate(map(len, parts[:-1]), initial=0)]

    def _top(self, scored: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for candidate in *scored.top, scored:  # Where two tokens have the same text, the likelier one stays.
            top.setdefault(self._token(candidate.token_id), finite(candidate.logprob))
        return top


class ChatReply(OpenAiReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def first_chunks(self) -> list[Json]:
        """OpenAI's client files choices in the order that they appear, and counts a first chunk's logprobs twice."""
        empty = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index, **empty}) for index in range(self._asked.n or 1)]

    def _content(self, response: GenerateResponse, streamed: bool) -> Json:
        message: Json = {} if streamed else {"role": "assistant"}
        message["content"] = response.text
        if response.reasoning:
            message |= {"content": response.text or None, "reasoning_content": response.reasoning}
        if response.tool_calls:
            self._calling.add(response.index)
            message |= {"content": response.text or None, "tool_calls": _calls(response.tool_calls, streamed)}
        logprobs = self._logprobs(response.logprobs) if self._asked.sampling.logprobs else None
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Json:
        entries = [self._entry(scored) | {"top_logprobs": list(map(self._entry, scored.top))} for scored in tokens]
        return {"content": entries}

    def _entry(self, scored: TokenLogprob) -> Json:
        piece = list(self._tokenizer.pieces[scored.token_id]) if self._tokenizer else None
        return {"token": self._token(scored.token_id), "logprob": finite(scored.logprob), "bytes": piece}


def _calls(parts: Iterable[ToolCall], streamed: bool) -> list[Json]:
    calls: dict[int, Json] = {}
    for part in parts:
        call = calls.setdefault(part.index, {"function": {"arguments": ""}})
        call["function"]["arguments"] += part.arguments
        if part.name:
            call |= {"id": part.id, "type": "function"}
            call["function"]["name"] = part.name
    return [{"index": index, **call} if streamed else call for index, call in calls.items()]


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_drafts,
            "rejected_prediction_tokens": usage.rejected_drafts,
        },
    }
