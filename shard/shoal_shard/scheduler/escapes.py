r"""Lets a model write `\/` and a bare DEL in a JSON string. JSON allows both, and llguidance has no option for them.

A model that is barred from the second half of `\/` has to write some other escape, which corrupts the string. So these
tokens are allowed wherever the `\u` escape of the same character is, and the matcher is given that in their place.
"""

from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray


@dataclass(frozen=True)
class Respelling:
    """For one kind of place in a string: between characters, or after a backslash."""

    stand_ins: dict[int, list[int]]  # by the token that the model writes
    # Only a JSON string takes a surrogate pair and refuses half of one, so these tell where a matcher stands.
    pair: list[int]
    half: list[int]

    @classmethod
    def all_for(cls, tokenizer: LLTokenizer) -> tuple["Respelling", ...]:
        def place(stand_ins: dict[str, str], opening: str) -> Respelling:
            spell = tokenizer.tokenize_str
            by_token = {
                tokens[0]: spell(stand_in)
                for text, stand_in in stand_ins.items()
                if len(tokens := spell(text)) == 1 and tokenizer.decode_str(tokens) == text
            }
            return cls(by_token, spell(rf"{opening}ud83d\ude42"), spell(f"{opening}ude42"))

        return place({r"\/": r"\u002f", "\x7f": r"\u007f"}, "\\"), place({"/": "u002f"}, "")

    def applies(self, matcher: LLMatcher) -> bool:
        takes = matcher.validate_tokens
        return takes(self.pair) == len(self.pair) and takes(self.half) < len(self.half)

    def allow(self, matcher: LLMatcher, mask: NDArray[np.int32]) -> None:
        if self.applies(matcher):
            for token in self.stand_ins:
                mask.view(np.uint8)[token // 8] |= 1 << token % 8
