"""Turns a conversation and its tools into a prompt, and says what to look for in the answer."""

import re

from shoal.limits import InvalidRequest, check_count
from shoal.v1 import inference_pb2 as pb
from shoal_router.history import prompt_for
from shoal_router.json_objects import json_object
from shoal_router.model import ServedModel
from shoal_router.text.markup import Calls, Markup, reasoning_after
from shoal_router.text.tool_formats import HERMES

MAX_TOOLS = 512

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


def must_call(request: pb.GenerateRequest) -> bool:
    if not request.HasField("tool_choice"):  # Reading a message that is absent builds one.
        return False
    return request.tool_choice.mode == pb.TOOL_MODE_REQUIRED or bool(request.tool_choice.name)


def has_format(request: pb.GenerateRequest) -> bool:
    """Whether a grammar holds the whole answer, with no room for free text."""
    return must_call(request) or request.format.WhichOneof("kind") is not None


def is_constrained(request: pb.GenerateRequest) -> bool:
    return has_format(request) or (any(tool.strict for tool in request.tools) and not _forbids_calls(request))


def _forbids_calls(request: pb.GenerateRequest) -> bool:
    return request.tool_choice.mode == pb.TOOL_MODE_NONE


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
    tools = request.tools if calls else ()
    prompt = prompt_for(request.messages, tools, variables, template, model.tool_format or HERMES)
    separate = request.separate_reasoning or not request.HasField("separate_reasoning")
    stops = request.stop_in_reasoning if request.HasField("stop_in_reasoning") else model.stop_in_reasoning
    reasoning = reasoning_after(prompt) if model.reasons else "no"
    return prompt, Markup(reasoning, calls, separate, stop_in_reasoning=stops or reasoning == "no")


def _calls(request: pb.GenerateRequest, model: ServedModel) -> Calls | None:
    choice, names = request.tool_choice, tuple(tool.name for tool in request.tools)
    check_count("tools", len(names), MAX_TOOLS)
    for index, name in enumerate(names):
        if not _TOOL_NAME.fullmatch(name) or name in names[:index]:
            raise InvalidRequest(f"tools[{index}].name", "must be unique, and 1 to 128 letters, digits or _ . : / -")
    if choice.name and choice.name not in names:
        raise InvalidRequest("tool_choice", f"names {choice.name[:128]!r}, which is not among the tools")
    if must_call(request) and not names:
        raise InvalidRequest("tool_choice", "requires a call, but there are no tools")
    if not must_call(request) and (not names or _forbids_calls(request)):
        return None
    # A grammar can hold any model to a format, but only a model that knows one will choose to use it.
    form = model.tool_format or (HERMES if must_call(request) else None)
    if form is None:
        advice = "Require a call with tool_choice, or start the server with --tool-call-parser"
        raise InvalidRequest("tools", f"cannot be used: the chat template shows no known format of calls. {advice}")
    names = (choice.name,) if choice.name else names
    only_one = bool(choice.name) or (request.HasField("parallel_tool_calls") and not request.parallel_tool_calls)
    return Calls(form, names, form.head_for(names), only_one, is_held=is_constrained(request))
