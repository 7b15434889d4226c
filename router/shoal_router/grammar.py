"""Turns an output format and a choice of tools into one grammar, in llguidance's dialect of Lark."""

from shoal.limits import InvalidRequest
from shoal.v1.inference_pb2 import GenerateRequest, OutputFormat
from shoal_router.call_grammar import arguments_rule, call_rules, strict_grammar
from shoal_router.chat import has_format, must_call
from shoal_router.json_objects import json_object
from shoal_router.lark import check_size, checked, free_text_rules, literal, pattern, spelt
from shoal_router.model import ServedModel
from shoal_router.schema import json_rule
from shoal_router.text.markup import END_THINK, THINK, Calls, Markup
from shoal_router.text.tokenizer import Tokenizer


def build_grammar(request: GenerateRequest, markup: Markup, model: ServedModel) -> str:
    """For a request that `is_constrained`. Call it on one of `shoal.grammars.grammar_threads`."""
    if markup.calls and not has_format(request):
        # Without a grammar, strict calls are still checked once they are written.
        return strict_grammar(request, markup, markup.calls, model) if model.runs_grammars else ""
    field = "tool_choice" if must_call(request) else str(request.format.WhichOneof("kind"))
    tokenizer = model.tokenizer_for(field)
    for option in "min_new_tokens", "ignore_eos":
        if getattr(request.sampling, option):
            raise InvalidRequest(option, "cannot be used with structured output, which ends where it is complete")
    rules, answers = [], []
    if not must_call(request):
        answers.append("formatted")
        rules.append(f"formatted: {checked(field, _format_rule(request.format))}")
    if markup.calls:
        answers.append("calls")
        tools = {index: tool for index, tool in enumerate(request.tools) if tool.name in markup.calls.names}
        check_size("tools", "".join(tool.parameters for tool in tools.values()))
        arguments = {at: checked(f"tools[{at}].parameters", arguments_rule(tool, at)) for at, tool in tools.items()}
        rules += call_rules(request, markup.calls, arguments, tokenizer)
    start = {"no": "answer", "begun": "thought", "maybe": f"{spelt(THINK, markup.tags, tokenizer)} thought | answer"}
    if markup.reasoning != "no":
        rules += _thought_rules(markup.calls, tokenizer)
    grammar = "\n".join([f"start: {start[markup.reasoning]}", f"answer: {' | '.join(answers)}", *rules])
    check_size("tools" if markup.calls else field, grammar)
    return grammar


def _format_rule(asked: OutputFormat) -> str:
    match asked.WhichOneof("kind"):
        case "json_schema":
            return json_rule(json_object("json_schema", asked.json_schema))
        case "regex":
            if (len(asked.regex) - len(asked.regex.rstrip("\\"))) % 2:  # llguidance would drop it without a word.
                raise InvalidRequest("regex", "cannot be used: it ends with a backslash that escapes nothing")
            return pattern(asked.regex) if asked.regex else '""'
        case "choice":
            if not asked.choice.options:
                raise InvalidRequest("choice", "is empty; give at least one option")
            return " | ".join(map(literal, asked.choice.options))
        case _:
            return json_rule({"type": "object"})


def _thought_rules(calls: Calls | None, tokenizer: Tokenizer) -> list[str]:
    """Any text, the closing tag, the line breaks that models put after it, and the answer. Or calls, with no tag."""
    closed, ends = r"to_answer /\n{0,2}/ answer", {"to_answer": END_THINK}
    if calls is None:
        return [f"thought: {closed}", *free_text_rules(ends, tokenizer)]
    ends["to_tag"] = calls.format.tags[0]
    return [f"thought: (to_tag opened)* ({closed} | to_tag opened)", *free_text_rules(ends, tokenizer)]
