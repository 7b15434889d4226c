"""Turns an output format and a choice of tools into one grammar, in llguidance's dialect of Lark."""

import json
import re

import llguidance

from shoal.grammars import MAX_GRAMMAR_BYTES
from shoal.limits import InvalidRequest
from shoal.v1.inference_pb2 import GenerateRequest, OutputFormat
from shoal_router.chat import json_object, must_call
from shoal_router.model import ServedModel
from shoal_router.schema import json_rule
from shoal_router.text.markup import END_THINK, THINK, Calls, Markup
from shoal_router.text.tokenizer import Tokenizer

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


def build_grammar(request: GenerateRequest, markup: Markup, model: ServedModel) -> str:
    """For a request that `is_constrained`. Call it on one of `shoal.grammars.grammar_threads`."""
    field = "tool_choice" if must_call(request) else str(request.format.WhichOneof("kind"))
    tokenizer = model.tokenizer_for(field)
    for option in "min_new_tokens", "ignore_eos":
        if getattr(request.sampling, option):
            raise InvalidRequest(option, "cannot be used with structured output, which ends where it is complete")
    rules, answers = [], []
    if not must_call(request):
        answers.append("formatted")
        rules.append(f"formatted: {_checked(field, _format_rule(request.format))}")
    if markup.calls:
        answers.append("calls")
        rules += _call_rules(request, markup.calls, tokenizer)
    thought = {"no": "", "begun": "thought", "maybe": f"({_spell(THINK, markup.tags, tokenizer)} thought)?"}
    if markup.reasoning != "no":
        rules += _thought_rules(tokenizer)
    grammar = "\n".join([f"start: {thought[markup.reasoning]} ({' | '.join(answers)})", *rules])
    _check_size("tools" if markup.calls else field, grammar)
    return grammar


def _format_rule(asked: OutputFormat) -> str:
    match asked.WhichOneof("kind"):
        case "json_schema":
            return json_rule(json_object("json_schema", asked.json_schema))
        case "regex":
            if (len(asked.regex) - len(asked.regex.rstrip("\\"))) % 2:  # llguidance would drop it without a word.
                raise InvalidRequest("regex", "cannot be used: it ends with a backslash that escapes nothing")
            return f"/{llguidance.regex_to_lark(asked.regex)}/" if asked.regex else '""'
        case "choice":
            if not asked.choice.options:
                raise InvalidRequest("choice", "is empty; give at least one option")
            return " | ".join(map(_literal, asked.choice.options))
        case _:
            return json_rule({"type": "object"})


def _call_rules(request: GenerateRequest, calls: Calls, tokenizer: Tokenizer) -> list[str]:
    form = calls.format

    def spell(text: str) -> str:
        return _spell(text, form.tags, tokenizer)

    rules, alternatives = [], []
    _check_size("tools", "".join(tool.parameters for tool in request.tools if tool.name in calls.names))
    for index, tool in enumerate(request.tools):
        if tool.name in calls.names:
            field = f"tools[{index}].parameters"
            schema = json_object(field, tool.parameters) if tool.parameters else _NO_PARAMETERS
            rules.append(f"arguments_{index}: {_checked(field, json_rule(schema | {'type': 'object'}))}")
            alternatives.append(f"{spell(form.call[0] + tool.name + form.call[1])} arguments_{index}")
    # Where the answer may be JSON too, only the tag tells a call from it.
    opening = form.tags[0] if form.may_omit_tag and not must_call(request) else form.opening
    more = "" if calls.only_one or form.separator is None else f"({spell(form.separator)} call)*"
    return [
        f"calls: {spell(opening)} call {more} {spell(form.closing)}",
        f"call: ({' | '.join(alternatives)}) {spell(form.call[2])}",
        *rules,
    ]


def _thought_rules(tokenizer: Tokenizer) -> list[str]:
    """Any text, the closing tag, and the line breaks that models put after it."""
    if (end_id := tokenizer.marker_id(END_THINK)) is None:
        return [r"thought: closed /\n{0,2}/", f"closed[lazy]: /(?s:.*)/ {_literal(END_THINK)}"]
    # Spelt out in ordinary tokens, the tag would end the reasoning for the parser but not for the grammar.
    spelt = llguidance.regex_to_lark(END_THINK)
    return [rf"thought: THOUGHT <[{end_id}]> /\n{{0,2}}/", f"THOUGHT: /(?s:.*)/ & ~/(?s:.*){spelt}(?s:.*)/"]


def _spell(text: str, tags: tuple[str, ...], tokenizer: Tokenizer) -> str:
    parts = re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]
    ids = [tokenizer.marker_id(part) if part in tags else None for part in parts]
    return " ".join(
        _literal(part) if id_ is None else f"<[{id_}]>" for part, id_ in zip(parts, ids, strict=True) if part
    )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _checked(field: str, rule: str) -> str:
    _check_size(field, rule)
    if error := llguidance.LLMatcher.validate_grammar(f"start: {rule}"):
        # Around the reason stand a position in the grammar and a quotation of it, which the client never wrote.
        reason = " ".join(re.split(r"\n +\d+ \| ", re.sub(r"^at \d+\(\d+\): ", "", error))[0].split())
        raise InvalidRequest(field, f"cannot be used: {reason if len(reason) < 500 else '... ' + reason[-500:]}")
    return rule


def _check_size(field: str, text: str) -> None:
    if (size := len(text.encode())) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(field, f"makes a grammar of {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}")
