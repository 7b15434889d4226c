"""Splits the text of a chat's answer into reasoning, content and tool calls, as it arrives.

Each state is a method that uses up what it can of the text at hand, and returns the next state or None to wait for
more. No state decides on text that more text could change, so the result does not depend on how the text was cut.
"""

import json
import re
import secrets
import string
from collections.abc import Callable
from typing import TypeAlias

from shoal.v1.inference_pb2 import GenerateResponse
from shoal_router.text.markup import END_THINK, THINK, Calls, Markup

CALL_ID_LENGTH = 9  # The only length that every family's templates take back.

_State: TypeAlias = Callable[[], "_State | None"]


class AnswerParser:
    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._state: _State = self._answer if markup.reasoning == "no" else self._start
        self._text = ""
        self._is_last = False
        self._response = GenerateResponse()
        self._call_count = 0
        self._depth, self._in_string, self._escaped = 0, False, False

    def split(self, response: GenerateResponse, is_last: bool) -> None:
        """Replaces the response's raw text by the parts that are now certain."""
        self._text += response.text
        self._response, self._is_last, response.text = response, is_last, ""
        while state := self._state():
            self._state = state

    def _start(self) -> _State | None:
        text = self._text.lstrip()
        if text.startswith(THINK):
            self._skip(len(self._text) - len(text) + len(THINK))
            return self._reasoning
        if THINK.startswith(text) and not self._is_last:
            return None
        return self._reasoning if self._markup.reasoning == "begun" else self._answer

    def _reasoning(self) -> _State | None:
        length, found = self._find(END_THINK)
        if self._markup.separate_reasoning:
            self._response.reasoning += self._take(length)
        else:
            self._response.text += self._take(length)
        if not found:
            return None
        self._skip(len(END_THINK))
        return self._after_reasoning

    def _after_reasoning(self) -> _State | None:
        self._skip(len(self._text) - len(self._text.lstrip("\n")))
        return self._answer if self._text else None

    def _answer(self) -> _State | None:
        calls = self._markup.calls
        if calls is None:
            self._response.text += self._take(len(self._text))
            return None
        if calls.format.may_omit_tag:
            if not self._text.strip() and not self._is_last:
                return None
            if self._text.lstrip().startswith("{"):
                return self._between_calls
        return self._content

    def _content(self) -> _State | None:
        length, found = self._find(self._calls.format.tags[0])
        if found or not self._is_last:  # White space before a call belongs to the call.
            length = len(self._text[:length].rstrip())
        self._response.text += self._take(length)
        return self._between_calls if found else None

    def _between_calls(self) -> _State | None:
        if head := self._calls.head.search(self._text):
            self._settle(self._take(head.end())[: head.start()].rstrip())
            self._begin_call(head[1])
            return self._arguments
        if self._is_last:
            self._settle(self._take(len(self._text)))
        return None

    def _arguments(self) -> _State | None:
        for at, character in enumerate(self._text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self._add_arguments(self._take(at + 1))
                    return self._between_calls
        self._add_arguments(self._take(len(self._text)))
        return None

    def _settle(self, text: str) -> None:
        """Deals with text that holds no usual head: the end of a call, calls with their keys reordered, and prose."""
        form = self._calls.format
        if self._call_count:
            is_cut_short = (form.call[2] + form.closing).startswith(text)
            text = "" if is_cut_short else re.sub(f"^{form.tail}", "", text)
        while True:
            before, tag, rest = text.partition(form.tags[0])
            if not tag and form.may_omit_tag:
                before, rest = "", text
            after = self._read_whole_calls(rest.lstrip())
            if after is None:
                break
            self._response.text += before.rstrip()
            text = re.sub(f"^{form.tail}", "", after)
        self._response.text += text.rstrip() if self._call_count else text

    def _read_whole_calls(self, text: str) -> str | None:
        """If `text` starts with a call or a list of calls in JSON, takes them and returns what follows."""
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return None
        calls = value if isinstance(value, list) else [value]
        if not calls or not all(isinstance(call, dict) and call.get("name") in self._calls.names for call in calls):
            return None
        for call in calls:
            arguments = call.get("arguments") or call.get("parameters") or {}
            self._begin_call(call["name"])
            written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            self._add_arguments(written.encode(errors="backslashreplace").decode())  # Lone surrogates stay escaped.
        return text[end:]

    def _begin_call(self, name: str) -> None:
        self._call_count += 1
        if self._is_wanted():
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
            self._response.tool_calls.add(index=self._call_count - 1, id=call_id, name=name)

    def _add_arguments(self, text: str) -> None:
        if text and self._is_wanted():
            parts = self._response.tool_calls
            (parts[-1] if parts else parts.add(index=self._call_count - 1)).arguments += text

    def _is_wanted(self) -> bool:
        return self._call_count == 1 or not self._calls.only_one

    @property
    def _calls(self) -> Calls:
        assert self._markup.calls, "Only an answer that may hold calls reaches the states that read them"
        return self._markup.calls

    def _find(self, tag: str) -> tuple[int, bool]:
        """How much of the text certainly comes before `tag`, and whether the tag is there."""
        text = self._text
        if (at := text.find(tag)) >= 0:
            return at, True
        starts = () if self._is_last else range(max(0, len(text) - len(tag) + 1), len(text))
        return next((at for at in starts if tag.startswith(text[at:])), len(text)), False

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        return taken

    def _skip(self, length: int) -> None:
        """Drops the reasoning's own markup, unless the reasoning is to stay in the text."""
        skipped = self._take(length)
        if not self._markup.separate_reasoning:
            self._response.text += skipped
