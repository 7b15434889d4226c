"""What all request bodies share: parsing, sampling fields and refusals. A null is the same as a missing field."""

import json
from abc import abstractmethod
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shoal.limits import InvalidRequest
from shoal.options import batch, output_format
from shoal.v1.inference_pb2 import GenerateRequest, OutputFormat, Sampling
from shoal_router.chat import Json
from shoal_router.request import MAX_CHOICES, only_one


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
Schema = Json | str

# Parsing holds the GIL, for a time that goes by the number of objects and values. Counting these bounds both cheaply.
_MOST_MARKS = {"{": 2**16, ",": 2**20}

_SAME_IN_SAMPLING = {
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "stop_token_ids", "ignore_eos"),
}

# Fields of OpenAI, vLLM and SGLang that would change the output, each with the values at which it would not.
# Null, "", [] and {} never do. A body that supports one declares it. Any other unknown field is taken to be harmless.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("echo", "use_beam_search", "continue_final_message", "return_hidden_states"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("tools", "functions", "suffix", "audio", "web_search_options"), ()),
    **dict.fromkeys(
        ("guided_grammar", "guided_whitespace_pattern", "grammar", "structural_tag", "whitespace_pattern"), ()
    ),
    **dict.fromkeys(("ebnf", "stop_regex", "bad_words", "allowed_token_ids"), ()),
    **dict.fromkeys(("chat_template", "chat_template_kwargs", "documents", "reasoning_effort", "lora_path"), ()),
    **dict.fromkeys(("prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens", "custom_logit_processor"), ()),
    **dict.fromkeys(("logits_processors", "token_ids_logprob", "session_params", "input_embeds"), ()),
    **dict.fromkeys(("image_data", "audio_data", "video_data"), ()),
    **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
    **dict.fromkeys(("thinking_token_budget", "enable_thinking", "reasoning", "logprob_token_ids"), ()),
    **dict.fromkeys(("max_tokens", "max_new_tokens", "response_format", "sampling_seed"), ()),
    **dict.fromkeys(("include_reasoning", "stream_reasoning"), (True,)),
    "return_token_ids": (False,),
    "verbosity": ("medium",),
    "modalities": (["text"],),
}


class JsonObject(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    def refuse_unsupported(self, path: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in (None, "", [], {}, *_UNSUPPORTED[name]):
                allowed = "".join(f" or set it to {json.dumps(neutral)}" for neutral in _UNSUPPORTED[name])
                raise InvalidRequest(path + name, f"is not supported; leave it out{allowed}")


class Options(JsonObject):
    """The fields that OpenAI's bodies have at the top, and SGLang's in `sampling_params`."""

    n: Count | None = None
    json_schema: Schema | None = None
    regex: str | None = None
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

    def sampling(self, seed: int | None, **fields: Any) -> Sampling:
        return Sampling(
            seed=seed if seed is None or seed < 2**63 else seed - 2**64,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            **self.model_dump(include=_SAME_IN_SAMPLING),
            **fields,
        )

    def formats(self) -> dict[str, tuple[str, Any]]:
        """For each field that can ask for a format: the kind of format, and the field's value."""
        return {"json_schema": ("json_schema", self.json_schema), "regex": ("regex", self.regex)}

    def output_format(self) -> OutputFormat | None:
        given = {name: (kind, value) for name, (kind, value) in self.formats().items() if value not in (None, "")}
        return output_format(*given[only_one(dict.fromkeys(given, True))]) if given else None


class Body(JsonObject):
    stream: bool | None = None
    cache_salt: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        for mark, most in _MOST_MARKS.items():
            if (count := data.count(mark.encode())) > most:
                raise InvalidRequest("body", f"has {count} of the character {mark!r}, and the limit is {most}")
        try:
            body = cls.model_validate_json(data.decode(json.detect_encoding(data)))
        except UnicodeDecodeError as error:
            raise InvalidRequest("body", f"must be JSON in UTF-8: {error}") from None
        except ValidationError as error:
            raise _first_problem(error) from None
        body.refuse_unsupported()
        return body

    @abstractmethod
    def spelling(self, field: str) -> str:
        """What the sender of this body calls a field of `GenerateRequest`."""

    @abstractmethod
    def to_request(self) -> GenerateRequest: ...


def prompt_fields(field: str, prompt: Any) -> Json:
    """The field of `GenerateRequest` for a text, a list of token ids, or a list of either."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not prompt:
        raise InvalidRequest(field, "is empty; it needs at least one token")
    if isinstance(prompt[0], int):
        return {"token_ids": prompt}
    if len(prompt) > MAX_CHOICES:
        raise InvalidRequest(field, f"has {len(prompt)} entries, and the limit is {MAX_CHOICES}")
    return {"batch": batch(prompt)}


def _first_problem(error: ValidationError) -> InvalidRequest:
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    # A union reports once for each alternative, and the one that got furthest is the one that the sender meant.
    same_field = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(same_field, key=lambda problem: len(problem["loc"]))
    path = ""
    for step in problem["loc"]:
        if isinstance(step, int):
            path += f"[{step}]"
        # The other steps are pydantic's names for the alternatives.
        elif step.isidentifier() and step != "str" and step.islower():
            path += f".{step}"
    return InvalidRequest(path.removeprefix(".") or "body", f"is not valid: {problem['msg']}")
