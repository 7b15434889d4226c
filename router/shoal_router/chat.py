"""Turns a conversation and its tools into a prompt, and says what to look for in the answer."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from shoal.limits import InvalidRequest
from shoal.v1 import inference_pb2 as pb
from shoal_router.model import ServedModel
from shoal_router.text.markup import Calls, Markup, reasoning_after
from shoal_router.text.tool_formats import HERMES, ToolFormat

MAX_TOOLS = 512

Json = dict[str, Any]

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
# Unlike the json module, this refuses lone surrogates and endless nesting.
_JSON_OBJECT = TypeAdapter(Json)


class _CallStyle(NamedTuple):
    """How a template wants the calls of earlier turns. Even those of one family disagree."""

    arguments_as_text: bool
    empty_content: str | None


def json_object(field: str, text: str) -> Json:
    try:
        return _JSON_OBJECT.validate_json(text.removeprefix("\ufeff"))
    except ValidationError as error:
        raise InvalidRequest(field, f"must be a JSON object: {error.errors()[0]['msg']}") from None


def must_call(request: pb.GenerateRequest) -> bool:
    if not request.HasField("tool_choice"):  # Reading a message that is absent builds one.
        return False
    return request.tool_choice.mode == pb.TOOL_MODE_REQUIRED or bool(request.tool_choice.name)


def has_format(request: pb.GenerateRequest) -> bool:
    """Whether a grammar holds the whole answer, with no room for free text."""
    return must_call(request) or request.format.WhichOneof("kind") is not None


def is_constrained(request: pb.GenerateRequest) -> bool:
    return has_format(request)


def render(request: pb.GenerateRequest, model: ServedModel) -> tuple[str, Markup]:
    tokenizer = model.tokenizer_for("messages")
    calls = _calls(request, model)
    template = tokenizer.tool_template if calls else tokenizer.chat_template
    if template is None:
        advice = "Send a prompt, or start the server with --chat-template"
        raise InvalidRequest("messages", f"cannot be used: {model.info.name} has no chat template. {advice}")
    variables = json_object("chat_template_kwargs", request.chat_template_kwargs or "{}")
    if taken := sorted(variables.keys() & {"messages", "tools"}):
        raise InvalidRequest("chat_template_kwargs", f"cannot set {taken[0]}, which is a field of the request")
    tools = [_tool(tool, index) for index, tool in enumerate(request.tools)] if calls else None

    def attempt(style: _CallStyle) -> str:
        messages = [_message(each, at, model.tool_format, style) for at, each in enumerate(request.messages)]
        if calls and tools and not template.reads_tools:
            _describe_tools(messages, tools, calls.format)
        return template.render(messages, tools, variables)

    styles = _styles(request, model.tool_format)
    for style in styles:
        try:
            prompt = attempt(style)
            break
        except InvalidRequest:
            if style is styles[-1]:
                raise
    separate = request.separate_reasoning or not request.HasField("separate_reasoning")
    stops = request.stop_in_reasoning if request.HasField("stop_in_reasoning") else model.stop_in_reasoning
    reasoning = reasoning_after(prompt) if model.reasons else "no"
    return prompt, Markup(reasoning, calls, separate, stop_in_reasoning=stops or reasoning == "no")


def _styles(request: pb.GenerateRequest, form: ToolFormat | None) -> list[_CallStyle]:
    """In the order to try them. None goes before "", with which the oldest templates drop the calls without a word."""
    as_object, as_text = [_CallStyle(False, "")], [_CallStyle(True, None), _CallStyle(True, "")]
    if not any(message.tool_calls for message in request.messages):
        return as_object
    return as_text + as_object if form and form.keeps_arguments_as_text else as_object + as_text


def _calls(request: pb.GenerateRequest, model: ServedModel) -> Calls | None:
    choice, names = request.tool_choice, tuple(tool.name for tool in request.tools)
    if len(names) > MAX_TOOLS:
        raise InvalidRequest("tools", f"has {len(names)} entries, and the limit is {MAX_TOOLS}")
    for index, name in enumerate(names):
        if not _TOOL_NAME.fullmatch(name) or name in names[:index]:
            raise InvalidRequest(f"tools[{index}].name", "must be unique, and 1 to 128 letters, digits or _ . : / -")
    if choice.name and choice.name not in names:
        raise InvalidRequest("tool_choice", f"names {choice.name[:128]!r}, which is not among the tools")
    if must_call(request) and not names:
        raise InvalidRequest("tool_choice", "requires a call, but there are no tools")
    if not must_call(request) and (not names or choice.mode == pb.TOOL_MODE_NONE):
        return None
    # A grammar can hold any model to a format, but only a model that knows one will choose to use it.
    form = model.tool_format or (HERMES if must_call(request) else None)
    if form is None:
        advice = "Require a call with tool_choice, or start the server with --tool-call-parser"
        raise InvalidRequest("tools", f"cannot be used: the chat template shows no known format of calls. {advice}")
    names = (choice.name,) if choice.name else names
    only_one = bool(choice.name) or (request.HasField("parallel_tool_calls") and not request.parallel_tool_calls)
    return Calls(form, names, form.head_for(names), only_one, is_held=is_constrained(request))


def _tool(tool: pb.Tool, index: int) -> Json:
    parameters = json_object(f"tools[{index}].parameters", tool.parameters or '{"type": "object", "properties": {}}')
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _message(message: pb.ChatMessage, index: int, form: ToolFormat | None, style: _CallStyle) -> Json:
    if not message.role:
        raise InvalidRequest(f"messages[{index}].role", 'is empty; give one such as "user"')
    turn: Json = {"role": message.role, "content": message.content}
    if message.HasField("name"):
        turn["name"] = message.name
    if message.reasoning:
        turn["reasoning_content"] = message.reasoning
    if message.tool_call_id:
        turn["tool_call_id"] = _call_id(message.tool_call_id, form)
    for call in message.tool_calls:
        arguments: str | Json = call.arguments or "{}"
        if not style.arguments_as_text:
            with suppress(InvalidRequest):  # A model's own broken call must not end the conversation.
                arguments = json_object("arguments", call.arguments or "{}")
        function = {"name": call.name, "arguments": arguments}
        turn.setdefault("tool_calls", []).append(
            {"id": _call_id(call.id, form), "type": "function", "function": function}
        )
    if message.tool_calls:
        turn["content"] = message.content or style.empty_content
    return turn


def _call_id(given: str, form: ToolFormat | None) -> str:
    if form and form.id_length and len(given) != form.id_length:
        return hashlib.sha256(given.encode()).hexdigest()[: form.id_length]
    return given


def _describe_tools(messages: list[Json], tools: list[Json], form: ToolFormat) -> None:
    """For a template with no place for tools, such as DeepSeek's, they join the system message."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = f"{form.opening}{form.call[0]}NAME{form.call[1]}ARGUMENTS{form.call[2]}{form.closing}"
    text = f"You can call these tools:\n{listing}\n\nWrite a call like this, with ARGUMENTS a JSON object:\n{example}"
    if messages[0]["role"] == "system":
        messages[0]["content"] = f"{messages[0]['content']}\n\n{text}"
    else:
        messages.insert(0, {"role": "system", "content": text})
