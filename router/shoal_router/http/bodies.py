"""What all request bodies share: parsing, sampling fields and refusals. A null is the same as a missing field."""

import json
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shoal.limits import MAX_LOGIT_BIASES, InvalidRequest
from shoal.options import batch, output_format
from shoal.v1.inference_pb2 import GenerateRequest, OutputFormat, Sampling
from shoal_router.http.unsupported import ANYWHERE, IN_OPTIONS, Neutral
from shoal_router.http.wanted import Wanted
from shoal_router.json_objects import Json
from shoal_router.request import MAX_CHOICES, check_count, only_one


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

_SAME_IN_SAMPLING = {
    *("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "stop_token_ids", "ignore_eos", "seed"),
}
_EMPTY: tuple[object, ...] = None, "", [], {}


class JsonObject(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    unsupported: ClassVar[Neutral] = ANYWHERE

    def refuse_unsupported(self, path: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and value not in (*_EMPTY, *self.unsupported[name]):
                allowed = "".join(f" or set it to {json.dumps(neutral)}" for neutral in self.unsupported[name])
                raise InvalidRequest(path + name, f"is not supported; leave it out{allowed}")


def refuse_misplaced(fields: object, path: str, home: JsonObject, where: str) -> None:
    """Refuses the options among `fields` that `home`, which is where they are read, does not repeat."""
    for name, value in fields.items() if isinstance(fields, dict) else ():
        if name in type(home).model_fields:
            harmless: tuple[object, ...] | None = (getattr(home, name),)
        else:
            harmless = home.unsupported.get(name)
        if harmless is not None and value not in (*_EMPTY, *harmless):
            raise InvalidRequest(path + name, f"is not read there; put it {where}")


class Options(JsonObject):
    """The fields that OpenAI's bodies have at the top, and SGLang's in `sampling_params`."""

    unsupported = IN_OPTIONS
    # The names that servers have for a field of `Sampling`. The first that is given counts.
    synonyms: ClassVar[dict[str, tuple[str, ...]]] = {
        "min_new_tokens": ("min_tokens", "min_new_tokens"),
        "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
        "stop": ("stop", "stop_sequences"),
    }

    n: Count | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    temperature: float | None = None
    top_k: Count | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Int32, float] | None = None
    seed: Seed | None = None
    stop: str | Array[str] | None = None
    stop_sequences: str | Array[str] | None = None
    stop_token_ids: Array[Int32] | None = None
    ignore_eos: bool | None = None
    min_tokens: Count | None = None
    min_new_tokens: Count | None = None

    def name_of(self, field: str) -> str:
        """The name under which a field of `Sampling` was given."""
        names = self.synonyms.get(field, (field,))
        return next((name for name in names if getattr(self, name) is not None), names[0])

    def sampling(self, **fields: Any) -> Sampling:
        check_count("logit_bias", len(self.logit_bias or ()), MAX_LOGIT_BIASES)  # A large map is slow to fill.
        given = {field: getattr(self, self.name_of(field)) for field in (*_SAME_IN_SAMPLING, *self.synonyms)}
        if isinstance(given["stop"], str):
            given["stop"] = [given["stop"]]
        if (given["seed"] or 0) >= 2**63:
            given["seed"] -= 2**64
        return Sampling(**given, **fields)

    def formats(self) -> dict[str, tuple[str, Any]]:
        """For each field that can ask for a format: the kind of format, and the field's value."""
        return {"json_schema": ("json_schema", self.json_schema), "regex": ("regex", self.regex)}

    def output_format(self) -> OutputFormat | None:
        given = {name: (kind, value) for name, (kind, value) in self.formats().items() if value not in (None, "")}
        return output_format(*given[only_one(dict.fromkeys(given, True))]) if given else None


class Body(JsonObject):
    unsupported = IN_OPTIONS

    stream: bool | None = None
    cache_salt: str | None = None
    extra_key: str | None = None  # SGLang's second salt

    @property
    def salt(self) -> str:
        return json.dumps([self.cache_salt or "", self.extra_key]) if self.extra_key else self.cache_salt or ""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Takes UTF-8 without a BOM."""
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            raise _first_problem(error) from None
        body.refuse_unsupported()
        return body

    def wanted(self, request: GenerateRequest) -> Wanted:
        """`request` is what `to_request` gave."""
        return Wanted(
            stream=bool(self.stream),
            n=request.n or 1,
            is_batch=bool(request.batch),
            logprobs=request.sampling.logprobs,
            top_logprobs=bool(request.sampling.top_logprobs),
            continuous_usage=request.continuous_usage,
            **self.own_wants(),
        )

    @abstractmethod
    def own_wants(self) -> dict[str, Any]:
        """The fields of `Wanted` that the request does not tell."""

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
    check_count(field, len(prompt), MAX_CHOICES)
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
