"""What to look for in a chat's answer. The prompt decides it, and both the parsers and the grammar follow it."""

import re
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
