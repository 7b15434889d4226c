r"""Lets a model write `\/` and a bare DEL in a JSON string. JSON allows both, and llguidance has no option for them.

A model that is barred from such a token writes some other, which corrupts the string. So these tokens are allowed
wherever they would be with the `\u` escape of the same character, and the matcher is given that in their place.
"""

import re
from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

_STAND_INS = {rb"\/": rb"\u002f", b"\x7f": rb"\u007f"}
_ESCAPE_OR_DEL = re.compile(rb"\\.|\x7f")


class Respelling:
    """For one kind of place in a string: between characters, or after a backslash."""

    def __init__(self, tokenizer: LLTokenizer, texts: dict[int, bytes], opening: bytes) -> None:
        """`texts` has what the matcher reads for each token, and `opening` is what an escape still lacks there."""
        spell = tokenizer.tokenize_bytes
        self._stand_ins = {token: spell(text) for token, text in texts.items()}
        # Only a JSON string takes a surrogate pair and refuses half of one, so these tell where a matcher stands.
        self._pair, self._half = spell(opening + rb"ud83d\ude42"), spell(opening + b"ude42")

    def stand_in(self, matcher: LLMatcher, token: int) -> list[int] | None:
        return self._stand_ins[token] if token in self._stand_ins and self._applies(matcher) else None

    def allow(self, matcher: LLMatcher, mask: NDArray[np.int32]) -> None:
        if self._applies(matcher):
            allow(mask, (token for token, stand_in in self._stand_ins.items() if takes(matcher, stand_in)))

    def _applies(self, matcher: LLMatcher) -> bool:
        return takes(matcher, self._pair) and not takes(matcher, self._half)


def find_respellings(tokenizer: LLTokenizer) -> tuple[Respelling, Respelling]:
    between, after_backslash = {}, {}
    for token in range(tokenizer.vocab_size):
        text = tokenizer.decode_bytes([token])
        if text.startswith(b"/"):  # There are many, but few tokens end with a backslash.
            after_backslash[token] = _respelt(b"\\" + text)[1:]
        if (rb"\/" in text or b"\x7f" in text) and not tokenizer.is_special_token(token):
            between[token] = _respelt(text)
    return Respelling(tokenizer, between, b"\\"), Respelling(tokenizer, after_backslash, b"")


def allow(mask: NDArray[np.int32], tokens: Iterable[int]) -> None:
    bits = mask.data.cast("B")
    for token in tokens:
        bits[token // 8] |= 1 << token % 8


def takes(matcher: LLMatcher, tokens: list[int]) -> bool:
    return matcher.validate_tokens(tokens) == len(tokens)


def _respelt(text: bytes) -> bytes:
    return _ESCAPE_OR_DEL.sub(lambda found: _STAND_INS.get(found[0], found[0]), text)
