"""Schemas as pydantic and zod write them, and answers that a grammar lets through although their schema does not."""

import datetime as dt
import decimal
import enum
import fractions
import ipaddress
import json
import re
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import llguidance
import openai
import pydantic as p
import pytest

from shoal_router.schema import json_rule
from shoal_router.validation import violation

ID = "123e4567-e89b-42d3-a456-426614174000"
BYTES = llguidance.LLTokenizer("byte")
HELLO = [{"role": "user", "content": "Hello"}]


class Colour(enum.Enum):
    RED = "red"


class Cat(p.BaseModel):
    kind: Literal["cat"]


class Dog(p.BaseModel):
    kind: Literal["dog"]
    puppies: list["Dog"] = []


class Point(NamedTuple):
    x: int
    y: float = 0


PYDANTIC = [
    *((kind, "a/b") for kind in (Path, p.SecretStr, bytes, re.Pattern, Any, str | None)),
    *((kind, ID) for kind in (uuid.UUID, p.UUID4)),
    *((kind, "https://example.com/a") for kind in (p.AnyUrl, p.HttpUrl)),
    *((kind, "192.0.2.1") for kind in (ipaddress.IPv4Address, p.IPvAnyAddress)),
    *((kind, [1, 2]) for kind in (set[int], frozenset[int], tuple[int, ...], tuple[int, float], Point)),
    *((kind, 3) for kind in (p.PositiveInt, p.FiniteFloat, p.ByteSize, decimal.Decimal, p.conint(multiple_of=3))),
    *((kind, "1.25") for kind in (decimal.Decimal, p.condecimal(max_digits=4, decimal_places=2), p.Json[float])),
    (ipaddress.IPv6Network, "2001:db8::/32"),
    (p.conint(ge=-(2**63), le=2**63 - 1), -3),
    (p.constr(max_length=2**53), "a"),
    (fractions.Fraction, "1/3"),
    (p.Base64Str, "YQ=="),
    (dt.datetime, "2024-02-29T12:00:00Z"),
    (dt.date, "2024-02-29"),
    (dt.time, "12:00:00Z"),
    (dt.timedelta, "P1DT2H"),
    (dict[str, int], {"a": 1}),
    (dict[int, int], {"1": 1}),
    (dict[Colour, int], {"red": 1}),
    (dict[Literal["a", "b"], int], {"b": 1}),
    (dict[uuid.UUID, int], {ID: 1}),
    (dict[p.constr(min_length=1), int], {"a": 1}),
    (dict[p.constr(pattern="^x"), int], {"xa": 1}),
    (Annotated[str, p.Field(deprecated=True, examples=["a"], json_schema_extra={"x-unit": "m"})], "a"),
    (Annotated[Cat | Dog, p.Field(discriminator="kind")], {"kind": "dog", "puppies": [{"kind": "dog"}]}),
]
ZOD = json.loads((Path(__file__).parents[1] / "data/schemas/zod.json").read_text())
del ZOD["zod 3 time"]  # Its schema says `format: time`, which needs the offset that zod itself refuses.


def model_of(kind):
    return p.create_model("Answer", v=(kind, ...))


def is_valid(schema, value):
    """Whether the grammar lets it be written, and the check of the finished text passes it."""
    matcher = llguidance.LLMatcher(BYTES, f"start: {json_rule(schema)}", log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    written = matcher.consume_tokens(list(json.dumps(value, ensure_ascii=False).encode())) and matcher.is_accepting()
    return written and violation(schema, value) is None


@pytest.mark.parametrize(("kind", "value"), PYDANTIC)
def test_pydantics_schemas_take_what_pydantic_does(kind, value):
    model = model_of(kind)
    model.model_validate_json(json.dumps({"v": value}))
    assert is_valid(model.model_json_schema(), {"v": value})


@pytest.mark.parametrize("name", ZOD)
def test_zods_schemas_take_what_zod_does(name):
    assert is_valid(*ZOD[name])


@pytest.mark.parametrize(
    ("kind", "value"),
    [(p.UUID4, ID.replace("-4", "-1")), (dict[Colour, int], {"blue": 1}), (dict[uuid.UUID, int], {"a": 1})],
)
def test_what_a_grammar_can_bar_is_not_left_to_the_check(kind, value):
    matcher = llguidance.LLMatcher(BYTES, f"start: {json_rule(model_of(kind).model_json_schema())}", log_level=0)
    assert not matcher.is_error()
    assert not matcher.consume_tokens(list(json.dumps({"v": value}).encode()))


def test_keywords_that_constrain_nothing_pass_and_properties_may_share_their_names():
    idle = {"not": False, "uniqueItems": False, "unevaluatedProperties": True, "dependentRequired": {}, "then": False}
    schema = idle | {"properties": {"format": {"const": {"format": "x"}}, "deprecated": {"type": "null"}}}
    assert is_valid(schema, {"format": {"format": "x"}, "deprecated": None})
    assert not is_valid(schema, {"format": {}})
    assert "deprecated" in json_rule(schema)


@pytest.mark.parametrize("name", ["deprecated", "uniqueItems", "contentSchema", "$vocabulary", "if", "minContains"])
def test_a_component_may_share_a_keywords_name(name):
    schema = {"components": {"schemas": {name: {"type": "null"}}}, "$ref": f"#/components/schemas/{name}"}
    assert is_valid(schema, None) and not is_valid(schema, 1)


def test_a_pattern_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr("shoal_router.validation.MAX_CPU_S", 0.05)
    with pytest.raises(TimeoutError):
        violation({"pattern": "^(?=a)(a|aa)+$"}, "a" * 200 + "b")


EITHER = {"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 5}]}
APPROXIMATED = [
    (EITHER, "3", "7", "fits more than one alternative"),
    ({"items": EITHER}, "[5.5]", "[5.5, 7]", r"\$\[1\] fits more than one alternative"),
    ({"oneOf": [{"multipleOf": 0.1}, {"multipleOf": 0.25}]}, "0.3", "0.5", "fits more than one alternative"),
    ({"uniqueItems": True}, "[1, 2]", "[1, 1]", "non-unique"),
    ({"propertyNames": {"minLength": 2}}, '{"ab": 1}', '{"a": 1}', "too short"),
    ({"pattern": r"^(?=.*\d).+$"}, '"a1"', '"ab"', "does not match"),
    ({"properties": {"größe": {"type": "integer"}}}, r'{"gr\u00f6\u00dfe": 1}', r'{"gr\u00f6\u00dfe": ""}', "integer"),
    ({"properties": {"a/b": {"type": "integer"}}}, r'{"a\/b": 1}', r'{"a\/b": ""}', "integer"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("schema", "good", "bad", "reason"), APPROXIMATED)
def test_an_answer_that_breaks_its_schema_never_ends_with_stop(api, say, schema, good, bad, reason, stream):
    def finish_reason(text):
        say(text)
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        reply = api.chat.completions.create(model="a", messages=HELLO, response_format=form, stream=stream)
        return (list(reply)[-1] if stream else reply).choices[0].finish_reason

    assert finish_reason(good) == "stop"
    with pytest.raises(openai.APIError, match=f"The answer does not fit its schema: .*{reason}"):
        finish_reason(bad)


def test_the_arguments_of_a_required_call_are_checked_too(api, say):
    def call(number):
        say(f'<tool_call>\n{{"name": "f", "arguments": {{"n": {number}}}}}\n</tool_call>')
        parameters = {"type": "dict", "properties": {"n": EITHER}}  # Arguments are an object, whatever it is called.
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        return api.chat.completions.create(model="a", messages=HELLO, tools=tools, tool_choice="required")

    assert call(3).choices[0].message.tool_calls[0].function.arguments == '{"n": 3}'
    with pytest.raises(openai.BadRequestError, match=r"The call of f does not fit its schema: \$.n fits more"):
        call(7)
