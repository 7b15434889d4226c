"""Validates a value against a JSON schema, in bounded time, with the meaning that grammars give to its keywords."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import cache
from typing import Any

import llguidance
import regex
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from shoal_router.json_objects import Json
from shoal_router.schema import FORMATS, rewritten

MAX_CPU_S = 5
MAX_REPEATS = 100_000

_TYPES = "null", "boolean", "object", "array", "number", "integer", "string"

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Json], Iterable[ValidationError] | None]  # validator, its value, instance, schema


def violation(schema: Json, value: Any) -> str | None:
    """How the value breaks the schema, if it does. Call it on one of `shoal.grammars.grammar_threads`."""
    draft = validators.validator_for(schema, default=Draft202012Validator)
    judge = _Judge()
    keywords = {name: judge.timed(keyword) for name, keyword in (dict(draft.VALIDATORS) | judge.keywords()).items()}
    schema = rewritten(schema, lambda part: {name: each for name, each in part.items() if _is_judged(name, each)})
    # The empty registry keeps jsonschema from fetching a $ref.
    error = best_match(validators.extend(draft, keywords)(schema, registry=Registry()).iter_errors(value))
    if error is None:
        return None
    if error.validator == "oneOf" and not error.context:
        return f"{error.json_path} fits more than one alternative of oneOf. Make them exclude each other, or use anyOf"
    return f"{error.json_path}: {error.message[:500]}"


def _is_judged(keyword: str, value: Any) -> bool:
    """A strict tool's schema is never refused, so it may hold keywords that mean nothing, such as a type of `float`."""
    match keyword, value:
        case "$schema", _:  # There jsonschema would go back to its own keywords.
            return False
        case "type", str():
            return value in _TYPES
        case "required", bool():
            return False
        case _:
            return value is not None or keyword == "const"


class _Judge:
    """jsonschema's own keywords match with `re`, which a client's pattern can keep from ever giving up the GIL."""

    def __init__(self) -> None:
        self._deadline_s = time.thread_time() + MAX_CPU_S
        self._string_matcher = cache(_string_matcher)

    def keywords(self) -> dict[str, Keyword]:
        return {
            "pattern": self._pattern,
            "format": self._format,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "multipleOf": _multiple_of,
            # llguidance takes these in the forms of every draft, whichever the schema names.
            "const": Draft202012Validator.VALIDATORS["const"],
            "items": _items,
            "additionalItems": _additional_items,
            "exclusiveMinimum": _unless_boolean(Draft202012Validator.VALIDATORS["exclusiveMinimum"]),
            "exclusiveMaximum": _unless_boolean(Draft202012Validator.VALIDATORS["exclusiveMaximum"]),
        }

    def timed(self, keyword: Keyword) -> Keyword:
        def check(*arguments: Any) -> Iterable[ValidationError] | None:
            if time.thread_time() > self._deadline_s:
                raise TimeoutError(f"it takes over {MAX_CPU_S} s")
            return keyword(*arguments)

        return check

    def _pattern(self, _: Any, pattern: str, instance: Any, schema: Json) -> Errors:
        if isinstance(instance, str) and not self._matches(pattern, instance):
            yield ValidationError(f"{instance[:100]!r} does not match {pattern!r}")

    def _format(self, _: Any, name: str, instance: Any, schema: Json) -> Errors:
        if isinstance(instance, str) and name in FORMATS and not self._allows("format", name, instance):
            yield ValidationError(f"{instance[:100]!r} is no {name}")

    def _pattern_properties(self, validator: Any, patterns: Json, instance: Any, schema: Json) -> Errors:
        for name, value in instance.items() if isinstance(instance, dict) else ():
            for pattern, wanted in patterns.items():
                if self._matches(pattern, name):
                    yield from validator.descend(value, wanted, path=name)

    def _additional_properties(self, validator: Any, wanted: Any, instance: Any, schema: Json) -> Errors:
        listed, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
        for name, value in instance.items() if isinstance(instance, dict) else ():
            if name not in listed and not any(self._matches(pattern, name) for pattern in patterns):
                yield from validator.descend(value, wanted, path=name)

    def _matches(self, pattern: str, text: str) -> bool:
        if not self._string_matcher("pattern", pattern).is_error():  # It has no look-around, `\b` or back-reference.
            return self._allows("pattern", pattern, text)
        # Compiling writes out each repeat, and has no time limit.
        if math.prod(int(count) or 1 for count in regex.findall(r"\{(\d+)", pattern)) > MAX_REPEATS:
            raise ValueError(f"a pattern that no grammar can hold has over {MAX_REPEATS} repeats")
        left_s = max(self._deadline_s - time.thread_time(), 0)
        return bool(regex.search(llguidance.regex_to_lark(pattern, "dw"), text, timeout=left_s, concurrent=True))

    def _allows(self, keyword: str, value: str, text: str) -> bool:
        matcher = self._string_matcher(keyword, value).deep_copy()
        spelt = list(json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f").encode())
        return matcher.try_consume_tokens(spelt) == len(spelt) and matcher.is_accepting()


def _string_matcher(keyword: str, value: str) -> llguidance.LLMatcher:
    grammar = llguidance.LLMatcher.grammar_from_json_schema({"type": "string", keyword: value})
    return llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)


def _multiple_of(validator: Any, unit: float, instance: Any, schema: Json) -> Errors:
    """In decimal, where 0.3 is a multiple of 0.1."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(unit)):
        yield ValidationError(f"{instance} is not a multiple of {unit}")


def _items(validator: Any, items: Any, instance: Any, schema: Json) -> Errors:
    draft = Draft7Validator if isinstance(items, list) else Draft202012Validator
    yield from draft.VALIDATORS["items"](validator, items, instance, schema)


def _additional_items(validator: Any, wanted: Any, instance: Any, schema: Json) -> Errors:
    if isinstance(schema.get("items"), list):
        yield from Draft7Validator.VALIDATORS["additionalItems"](validator, wanted, instance, schema)


def _unless_boolean(keyword: Keyword) -> Keyword:
    return lambda validator, bound, *rest: None if isinstance(bound, bool) else keyword(validator, bound, *rest)
