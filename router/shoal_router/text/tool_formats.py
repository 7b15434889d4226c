"""How each family of models writes tool calls. One entry serves both the parser and the grammar."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

# What --tool-call-parser takes: the families, by the names that SGLang and vLLM have for them.
TOOL_CALL_PARSERS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25"), "hermes"),
    **dict.fromkeys(("llama3", "llama3_json"), "llama3"),
    "mistral": "mistral",
    **dict.fromkeys(("deepseekv3", "deepseek_v3"), "deepseekv3"),
    **dict.fromkeys(("deepseekv31", "deepseek_v31"), "deepseekv31"),
}


@dataclass(frozen=True)
class ToolFormat:
    family: str
    sign: str  # What a chat template that writes this format contains.
    tags: tuple[str, ...]  # Each may be one token, special or not, or several. The first announces calls.

    # The model's own spelling: opening, calls with separators between them, closing.
    call: tuple[str, str, str]  # Before the name, between name and arguments, after the arguments.
    separator: str | None  # None if a turn holds one call at most.

    # Regular expressions for all that models are seen to write: up to a call's arguments, and right after them.
    head: str
    tail: str

    opening: str = ""
    closing: str = ""
    may_omit_tag: bool = False  # An answer that starts with a JSON object may be a call.
    keeps_arguments_as_text: bool = False  # Its templates paste arguments in, where others serialize an object.
    id_length: int | None = None  # Its templates refuse other ids.

    @property
    def lists_calls(self) -> bool:
        """Whether calls follow each other as plain JSON, with no tag for each."""
        return self.call[0].startswith("{")

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Calls, given as names and arguments, as the model would write them."""
        each = (f"{self.call[0]}{name}{self.call[1]}{arguments}{self.call[2]}" for name, arguments in calls)
        return self.opening + ("; " if self.separator is None else self.separator).join(each) + self.closing

    def head_for(self, names: Sequence[str]) -> re.Pattern[str]:
        """Ends where the arguments' object starts. Its one group is the name."""
        return re.compile(self.head.replace("NAME", f"({'|'.join(map(re.escape, names))})") + r"\s*(?=\{)")


_JSON_HEAD = r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"NAME"\s*,\s*"(?:arguments|parameters)"\s*:'
_JSON_END = r'(?:\s*,\s*"id"\s*:\s*"\w*")?\s*\}'

HERMES = ToolFormat(
    family="hermes",
    sign="<tool_call>",
    tags=("<tool_call>", "</tool_call>"),
    call=('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
    separator="\n",
    head="<tool_call>" + _JSON_HEAD,
    tail=rf"(?:{_JSON_END})?(?:\s*</tool_call>)?",
)
_LLAMA3 = ToolFormat(
    family="llama3",
    sign='"parameters": dictionary',
    tags=("<|python_tag|>",),
    call=('{"name": "', '", "parameters": ', "}"),
    separator=None,
    head=rf"(?:<\|python_tag\|>|^(?:{_JSON_END}\s*[;,]?)?){_JSON_HEAD}",
    tail=rf"(?:{_JSON_END})?;?",
    may_omit_tag=True,
)
_MISTRAL = ToolFormat(
    family="mistral",
    sign="[TOOL_CALLS]",
    tags=("[TOOL_CALLS]",),
    opening="[TOOL_CALLS][",
    call=('{"name": "', '", "arguments": ', "}"),
    separator=", ",
    closing="]",
    head=rf"(?:\[TOOL_CALLS\]\s*\[?|^{_JSON_END}\s*,){_JSON_HEAD}",
    tail=rf"(?:{_JSON_END})?(?:\s*\])?",
    id_length=9,
)
_MISTRAL_ARGS = ToolFormat(
    family="mistral",
    sign="[ARGS]",
    tags=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    call=("[TOOL_CALLS]", "[ARGS]", ""),
    separator="",
    head=r"\[TOOL_CALLS\]\s*NAME(?:\[CALL_ID\]\w*)?\[ARGS\]",
    tail="",
    id_length=9,
)

_CALLS, _CALL, _SEP = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"  # noqa: RUF001
_END_CALL, _END_CALLS = "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"  # noqa: RUF001
_DEEPSEEK_V3 = ToolFormat(
    family="deepseekv3",
    sign=_SEP,
    tags=(_CALLS, _CALL, _SEP, _END_CALL, _END_CALLS),
    opening=_CALLS,
    call=(f"{_CALL}function{_SEP}", "\n```json\n", f"\n```{_END_CALL}"),
    separator="\n",
    closing=_END_CALLS,
    head=rf"(?:{_CALLS}\s*)?{_CALL}(?:function{_SEP})?NAME(?:\s*```(?:json)?|{_SEP})",
    tail=rf"(?:\s*```)?(?:\s*{_END_CALL})?(?:\s*{_END_CALLS})?",
    keeps_arguments_as_text=True,
)
_DEEPSEEK_V31 = replace(
    _DEEPSEEK_V3, family="deepseekv31", sign=f"['name'] + '{_SEP}'", call=(_CALL, _SEP, _END_CALL), separator=""
)

# Where one sign implies another, the narrower comes first.
FORMATS = (
    _DEEPSEEK_V31,
    _DEEPSEEK_V3,
    _MISTRAL_ARGS,
    replace(_MISTRAL, sign="[TOOL_CALLS] [", opening="[TOOL_CALLS] ["),
    _MISTRAL,
    HERMES,
    _LLAMA3,
)


def bare_head(names: Sequence[str]) -> str:
    """A regular expression for a call with no tag, up to its arguments."""
    return r"\s*;?" + _JSON_HEAD.replace("NAME", f"(?:{'|'.join(map(re.escape, names))})")


def choose_format(parser: str, template: str) -> ToolFormat | None:
    """The format for a value of --tool-call-parser and the source of a chat template."""
    if parser != "auto":
        family = [each for each in FORMATS if each.family == TOOL_CALL_PARSERS[parser]]
        return next((each for each in family if each.sign in template), family[-1])
    if "<function=" in template or "<arg_key>" in template:  # Qwen3-Coder and GLM put XML between Hermes's tags.
        return None
    return next((each for each in FORMATS if each.sign in template), None)
