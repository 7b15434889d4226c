"""Spells texts, tags and free text in llguidance's dialect of Lark, and checks its rules."""

import json
import re
from collections.abc import Mapping

import llguidance

from shoal.grammars import MAX_GRAMMAR_BYTES
from shoal.limits import InvalidRequest
from shoal_router.text.tokenizer import Tokenizer

_ANY = "(?s:.*)"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def pattern(regex: str) -> str:
    return f"/{llguidance.regex_to_lark(regex)}/"


def spelt(text: str, tags: tuple[str, ...], tokenizer: Tokenizer) -> str:
    """Those of `tags` that are tokens of their own are matched as such."""
    parts = re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]
    ids = [tokenizer.marker_id(part) if part in tags else None for part in parts]
    return " ".join(
        literal(part) if id_ is None else f"<[{id_}]>" for part, id_ in zip(parts, ids, strict=True) if part
    )


def free_text_rules(ends: Mapping[str, str], tokenizer: Tokenizer, not_starting: str = "") -> list[str]:
    """`TEXT`, which holds none of the tags in `ends`, and under each one's name a rule for such text and that tag.

    The parsers see only text, so a tag counts whether it is one token or is spelt out in several.
    """
    any_tag = f"(?:{'|'.join(map(re.escape, ends.values()))})"
    other_start = f" & ~{pattern(f'(?:{not_starting}){_ANY}')}" if not_starting else ""
    rules = [f"TEXT: /{_ANY}/ & ~{pattern(_ANY + any_tag + _ANY)}{other_start}"]
    for name, tag in ends.items():
        token_id = tokenizer.marker_id(tag)
        rules += [
            f"{name}: {name.upper()}" + ("" if token_id is None else f" | TEXT <[{token_id}]>"),
            f"{name.upper()}: {pattern(_ANY + re.escape(tag))} & ~{pattern(f'{_ANY}{any_tag}(?s:.+)')}{other_start}",
        ]
    return rules


def checked(field: str, rule: str) -> str:
    check_size(field, rule)
    if error := problem_of(rule):
        # Around the reason stand a position in the grammar and a quotation of it, which the client never wrote.
        reason = " ".join(re.split(r"\n +\d+ \| ", re.sub(r"^at \d+\(\d+\): ", "", error))[0].split())
        raise InvalidRequest(field, f"cannot be used: {reason if len(reason) < 500 else '... ' + reason[-500:]}")
    return rule


def problem_of(rule: str) -> str:
    return llguidance.LLMatcher.validate_grammar(f"start: {rule}")


def check_size(field: str, text: str) -> None:
    if (size := len(text.encode())) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(field, f"makes a grammar of {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}")
