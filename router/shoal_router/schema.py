"""Turns a JSON schema into a rule of llguidance's dialect of Lark.

llguidance refuses keywords that it does not know how to enforce, even those that constrain nothing. So the schema is
rewritten first. Where the result allows more than the client's schema does, `schema_check.py` judges the finished text.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from shoal_router.json_objects import Json

# Enough to indent, while a model that likes white space cannot write it for ever.
WHITESPACE = r"[ ]|\n[ \t]{0,40}"
# Those that llguidance enforces. To JSON Schema, any other format is an annotation.
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")

_OPTIONS = {"whitespace_pattern": WHITESPACE, "coerce_one_of": True, "json_allow_general_unicode_escapes": True}
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMING_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_NAMING_KEYWORDS |= {"schemas"}  # OpenAPI's, under `components`
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "contentSchema"}
# llguidance cannot compile the very ends of 64 bits, and counts characters in 32.
_FAR_BOUNDS = {"minimum": -9e18, "exclusiveMinimum": -9e18, "maximum": 9e18, "exclusiveMaximum": 9e18, "maxLength": 4e9}
_UUID_FORMAT = re.compile(r"uuid([1-8])")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\\[])*\]|\(\?<?[=!]|.", re.DOTALL)


def json_rule(schema: Json, lenient: bool = False) -> str:
    """With `lenient`, llguidance passes over the keywords that it would refuse."""
    options = _OPTIONS | {"lenient": True} if lenient else _OPTIONS
    enforceable = rewritten(schema, lambda part: _enforceable(part, schema))
    return f"%json {json.dumps(enforceable | {'x-guidance': options}, ensure_ascii=False)}"


def is_approximated(schema: Json) -> bool:
    """Whether `json_rule` may allow a text that the schema does not."""
    found = False

    def look(part: Json) -> Json:
        nonlocal found
        found |= "oneOf" in part or part.get("uniqueItems") is True
        found |= not _allows_any_name(part.get("propertyNames", True))
        found |= any(_is_far_bound(*entry) for entry in part.items())
        found |= isinstance(pattern := part.get("pattern"), str) and without_look_around(pattern) != pattern
        return part

    rewritten(schema, look)
    return found


def rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Applies `change` to each schema within this one. A `$ref` may point into any keyword, known or not."""
    if isinstance(schema, list):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    part = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMING_KEYWORDS and isinstance(value, dict):
            part[keyword] = {name: rewritten(each, change) for name, each in value.items()}
        elif keyword not in _DATA_KEYWORDS:
            part[keyword] = rewritten(value, change)
    return change(part)


def without_look_around(pattern: str) -> str:
    """It matches all that `pattern` does."""
    if not any(opening in pattern for opening in _LOOK_AROUND):
        return pattern
    kept, depth = [], 0
    for part in _REGEX_PART.findall(pattern):
        if depth or part in _LOOK_AROUND:
            depth += part.startswith("(") - (part == ")")
        else:
            kept.append(part)
    return pattern if depth else "".join(kept)


def _enforceable(part: Json, root: Json) -> Json:
    kept = {keyword: value for keyword, value in part.items() if not _is_left_out(keyword, value, part)}
    also: list[Json | bool] = []
    if isinstance(pattern := kept.get("pattern"), str):
        kept["pattern"] = without_look_around(pattern)
    if isinstance(name := kept.get("format"), str) and name not in FORMATS:
        del kept["format"]
        if version := _UUID_FORMAT.fullmatch(name):  # pydantic's
            also.append({"pattern": _uuid_pattern(version[1], "89abAB")})
    if "not" in kept and _allows_anything(kept["not"]):  # zod's `never`
        del kept["not"]
        also.append(False)
    if "propertyNames" in kept:
        also += _only_names(kept.pop("propertyNames"), root, may_match="patternProperties" not in kept)
    if also and isinstance(others := kept.get("allOf", []), list):
        kept["allOf"] = others + also
    return kept


def _is_left_out(keyword: str, value: Any, part: Json) -> bool:
    match keyword:
        case "deprecated" | "contentSchema" | "$vocabulary" | "uniqueItems":
            return True
        case "not":
            return value is False
        case "unevaluatedProperties" | "unevaluatedItems":
            return _allows_anything(value)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(each == [] or _allows_anything(each) for each in value.values())
        case "minContains" | "maxContains":
            return "contains" not in part
        case "if" | "then" | "else":
            return "if" not in part or all(_allows_anything(part.get(branch, True)) for branch in ("then", "else"))
        case _:
            return _is_far_bound(keyword, value)


def _is_far_bound(keyword: str, value: Any) -> bool:
    """Such as the range of a float or of a 64-bit integer, which zod states."""
    if keyword not in _FAR_BOUNDS or not isinstance(value, int | float):
        return False
    return value < far if (far := _FAR_BOUNDS[keyword]) < 0 else value > far


def _allows_anything(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= _ANNOTATIONS)


def _allows_any_name(names: Any) -> bool:
    if isinstance(names, dict) and names.get("type") == "string":
        names = {keyword: value for keyword, value in names.items() if keyword != "type"}
    return _allows_anything(names)


def _only_names(names: Any, root: Json, may_match: bool) -> list[Json]:
    """`propertyNames`, as far as it can be said in keywords that llguidance has. Two patterns must not overlap."""
    if not isinstance(names, dict):
        return [] if names else [{"additionalProperties": False}]
    if isinstance(definitions := root.get("$defs"), dict):  # Where pydantic puts an enum.
        target = definitions.get(str(names.get("$ref")).removeprefix("#/$defs/"))
        names = target if isinstance(target, dict) else names
    if isinstance(listed := [names["const"]] if "const" in names else names.get("enum"), list):
        return [{"properties": {name: True for name in listed if isinstance(name, str)}, "additionalProperties": False}]
    pattern = names.get("pattern", _uuid_pattern() if names.get("format") == "uuid" else None)
    if may_match and isinstance(pattern, str):
        return [{"patternProperties": {without_look_around(pattern): True}, "additionalProperties": False}]
    return []


def _uuid_pattern(version: str = "0-9a-fA-F", variant: str = "0-9a-fA-F") -> str:
    digit = "[0-9a-fA-F]"
    return f"^{digit}{{8}}-{digit}{{4}}-[{version}]{digit}{{3}}-[{variant}]{digit}{{3}}-{digit}{{12}}$"
