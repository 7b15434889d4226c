"""What to look for in a chat's answer. The prompt decides it, and both the parsers and the grammar follow it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from shoal_router.text.tool_formats import ToolFormat

THINK, END_THINK = "<think>", "</think>"

Reasoning: TypeAlias = Literal["no", "maybe", "begun"]


@dataclass(frozen=True)
class Calls:
    """The calls that an answer may hold."""

    format: ToolFormat
    names: tuple[str, ...]
    head: re.Pattern[str]
    only_one: bool
    is_held: bool  # By a grammar, so that none can break.

    def may_open(self, text: str) -> bool:
        """Whether the text after a tag starts, or may yet start, as a call does and prose does not."""
        form, text = self.format, text.lstrip()
        starts = "{", "[", *self.names, *filter(form.call[0].startswith, form.tags)
        return text.startswith(starts) or any(start.startswith(text) for start in starts)


@dataclass(frozen=True)
class Markup:
    reasoning: Reasoning
    calls: Calls | None
    separate_reasoning: bool = True
    stop_in_reasoning: bool = True

    @property
    def tags(self) -> tuple[str, ...]:
        return (() if self.reasoning == "no" else (THINK, END_THINK)) + (self.calls.format.tags if self.calls else ())


def reasoning_after(prompt: str) -> Reasoning:
    """Templates open the tag to make a model reason, and close it to keep it from doing so."""
    end = prompt.rstrip()
    return "begun" if end.endswith(THINK) else "no" if end.endswith(END_THINK) else "maybe"


def find_tag(text: str, tags: Sequence[str], is_last: bool) -> tuple[int, bool]:
    """How much of the text certainly comes before any of `tags`, and whether one is there."""
    if found := [at for tag in tags if (at := text.find(tag)) >= 0]:
        return min(found), True
    if is_last:
        return len(text), False
    # No tag has its first character twice, so it can have begun only at the last of those.
    begun = [at for tag in tags if (at := text.rfind(tag[0], -len(tag))) >= 0 and tag.startswith(text[at:])]
    return min(begun, default=len(text)), False
