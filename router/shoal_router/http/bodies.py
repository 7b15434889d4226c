"""OpenAI's request bodies, and the `GenerateRequest` that each stands for. A null is the same as a missing field."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shoal.limits import InvalidRequest
from shoal.v1.inference_pb2 import ChatMessage, GenerateRequest, Sampling
from shoal_router.request import MAX_MESSAGES


def _whole_number(value: object) -> object:
    """JSON has one kind of number, and some encoders write 16 as 16.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


# These bounds only make a number fit the wire. The real limits are checked on the shared path.
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Count = Annotated[Int32, BeforeValidator(_whole_number)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(_whole_number)]
T = TypeVar("T")
# Otherwise a million wrong items would make a million error records.
Array = Annotated[list[T], Field(fail_fast=True)]

OPENAI_COMPLETION_MAX_TOKENS = 16

_SAME_IN_SAMPLING = {
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "stop_token_ids", "ignore_eos"),
}

# Fields of OpenAI, vLLM and SGLang that would change the output, each with the values at which it would not.
# Null, "", [] and {} never do. Any other unknown field is taken to be harmless.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("echo", "use_beam_search", "continue_final_message", "return_hidden_states"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("tools", "functions", "tool_calls", "tool_call_id", "suffix", "audio", "web_search_options"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("json_schema", "regex", "ebnf", "stop_regex", "bad_words", "allowed_token_ids"), ()),
    **dict.fromkeys(("chat_template", "chat_template_kwargs", "documents", "reasoning_effort", "lora_path"), ()),
    **dict.fromkeys(("prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens", "custom_logit_processor"), ()),
    "logits_processors": (),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    def refuse_unsupported(self, path: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in (None, "", [], {}, *_UNSUPPORTED[name]):
                allowed = "".join(f" or set it to {json.dumps(neutral)}" for neutral in _UNSUPPORTED[name])
                raise InvalidRequest(path + name, f"is not supported; leave it out{allowed}")


class StreamOptions(_Object):
    include_usage: bool | None = None


class Body(_Object):
    """What completions and chats have in common."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: float | None = None
    top_k: Count | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Int32, float] | None = None
    seed: Seed | None = None
    stop: str | Array[str] | None = None
    stop_token_ids: Array[Int32] | None = None
    ignore_eos: bool | None = None
    add_special_tokens: bool | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data.decode(json.detect_encoding(data)))
        except UnicodeDecodeError as error:
            raise InvalidRequest("body", f"must be JSON in UTF-8: {error}") from None
        except ValidationError as error:
            raise _first_problem(error) from None
        body.refuse_unsupported()
        return body

    def spelling(self, field: str) -> str:
        """What the sender of this body calls a field of `GenerateRequest`."""
        max_tokens = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return {"max_new_tokens": max_tokens, "min_new_tokens": "min_tokens", "token_ids": "prompt"}.get(field, field)

    def _sampling(self, default_max_tokens: int | None, **logprobs: Any) -> Sampling:
        limits = self.max_completion_tokens, self.max_tokens, default_max_tokens
        return Sampling(
            max_new_tokens=next((limit for limit in limits if limit is not None), None),
            min_new_tokens=self.min_tokens,
            seed=self.seed if self.seed is None or self.seed < 2**63 else self.seed - 2**64,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            **self.model_dump(include=_SAME_IN_SAMPLING),
            **logprobs,
        )


class CompletionBody(Body):
    prompt: str | Array[Int32] | Array[str] | Array[Array[Int32]]
    logprobs: Count | Literal[False] | None = None

    def spelling(self, field: str) -> str:
        return "logprobs" if field == "top_logprobs" else super().spelling(field)

    def to_request(self) -> GenerateRequest:
        prompt: Any = self.prompt
        if prompt == [] or prompt == [[]]:
            raise InvalidRequest("prompt", "is empty; it needs at least one token")
        if isinstance(prompt, list) and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise InvalidRequest("prompt", f"holds {len(prompt)} prompts; send one in each request")
            prompt = prompt[0]
        if self.add_special_tokens is False and isinstance(prompt, str):
            raise InvalidRequest("add_special_tokens", "cannot be false for a text prompt; send token ids")
        wants_logprobs = self.logprobs is not None and self.logprobs is not False
        sampling = self._sampling(
            # OpenAI's default must not contradict a minimum, which OpenAI does not have.
            max(OPENAI_COMPLETION_MAX_TOKENS, self.min_tokens or 0),
            logprobs=wants_logprobs,
            top_logprobs=self.logprobs or 0,
        )
        if isinstance(prompt, str):
            return GenerateRequest(prompt=prompt, sampling=sampling)
        return GenerateRequest(token_ids=prompt, sampling=sampling)


class TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    role: str
    content: str | Array[TextPart] | None = None
    name: str | None = None

    def to_proto(self) -> ChatMessage:
        content = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        # "developer" is OpenAI's newer name for the role that templates know as "system".
        role = "system" if self.role == "developer" else self.role
        return ChatMessage(role=role, content=content or "", name=self.name)


class ChatBody(Body):
    messages: Annotated[Array[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: Count | None = None

    def to_request(self) -> GenerateRequest:
        if self.add_special_tokens:
            raise InvalidRequest("add_special_tokens", "cannot be true for a chat; its template adds them")
        for index, message in enumerate(self.messages):
            message.refuse_unsupported(f"messages[{index}].")
            if message.content is None and message.role != "assistant":
                raise InvalidRequest(f"messages[{index}].content", "is missing; only an assistant's may be left out")
        return GenerateRequest(
            messages=[message.to_proto() for message in self.messages],
            sampling=self._sampling(None, logprobs=self.logprobs, top_logprobs=self.top_logprobs),
        )


def _first_problem(error: ValidationError) -> InvalidRequest:
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    # A union reports once for each alternative, and the one that got furthest is the one that the sender meant.
    same_field = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(same_field, key=lambda problem: len(problem["loc"]))
    path = ""
    for step in problem["loc"]:
        if isinstance(step, int):
            path += f"[{step}]"
        elif step.isidentifier() and step != "str":  # The others are pydantic's names for the alternatives.
            path += f".{step}"
    return InvalidRequest(path.removeprefix(".") or "body", f"is not valid: {problem['msg']}")
