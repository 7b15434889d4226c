r"""Lets a model write `\u00fc` in a JSON string that has a pattern.

There llguidance takes `\u` only for control characters, so a model that began one for `ü` would have to end it as one
of those. So the matcher is kept as it was before the backslash, and is given the character once the escape is whole.
"""

import json
import re
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer

from shoal_shard.scheduler.escapes import takes

_OPENING = re.compile(rb"\\(u0{0,2})?\Z")
# Trying every token that starts with a digit would take too long, so one may run only a letter past its digits.
_CONTINUATION = re.compile(rb"\\?u?[0-9a-f]*|[a-f]{1,2}[a-z]", re.IGNORECASE)
_UNFINISHED = re.compile(rb"(\\ud[89ab]..)?(\\(u[0-9a-f]{0,3})?)?", re.IGNORECASE)
# An escape may go on if it can end as one of these does. So it never comes to a dead end.
_ENDINGS = rb"\u4ee9", rb"\ud83d\ude42", rb"\u000b", rb"\u001f"
# Only a JSON string with a pattern takes the first of a pair, and not the same digits in another order.
_PROBES = (rb"\u001f", rb"\u01f0"), (rb"\u000b", rb"\u00b0")


@dataclass(frozen=True)
class OpenEscape:
    before: LLMatcher  # It is never advanced, so drafts may share it.
    text: bytes

    @property
    def is_whole(self) -> bool:
        return not _UNFINISHED.fullmatch(self.text)


class PatternEscapes:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._spell = spell = tokenizer.tokenize_bytes
        self._probes = [(spell(control), spell(other)) for control, other in _PROBES]
        self._openings: dict[int, tuple[list[int], bytes]] = {}  # What comes before the backslash, and the rest.
        self.continuations: dict[int, bytes] = {}
        for token in range(tokenizer.vocab_size):
            text = tokenizer.decode_bytes([token])
            if opening := _OPENING.search(text):
                self._openings[token] = spell(text[: opening.start()]), opening[0]
            if text and _CONTINUATION.fullmatch(text):
                self.continuations[token] = text

    def opened(self, matcher: LLMatcher, token: int) -> OpenEscape | None:
        """The escape that the token begins. `matcher` has yet to read the token."""
        if token not in self._openings:
            return None
        lead, text = self._openings[token]
        if not any(takes(matcher, lead + good) and not takes(matcher, lead + bad) for good, bad in self._probes):
            return None
        before = matcher.deep_copy()
        before.consume_tokens(lead)
        return OpenEscape(before, text)

    def continued(self, escape: OpenEscape, token: int) -> OpenEscape | None:
        """None if the token has no place in a `\\u` escape of a character that the pattern allows."""
        if token not in self.continuations or not (text := escape.text + self.continuations[token]).startswith(rb"\u"):
            return None
        longer = OpenEscape(escape.before, text)
        for whole in [text] if longer.is_whole else (text + ending[len(text) :] for ending in _ENDINGS):
            if (tokens := self._unescaped(whole)) and takes(escape.before, tokens):
                return longer
        return None

    def closed(self, escape: OpenEscape) -> LLMatcher:
        matcher = escape.before.deep_copy()
        matcher.consume_tokens(self._unescaped(escape.text))
        return matcher

    def _unescaped(self, text: bytes) -> list[int]:
        """As llguidance spells it. Empty if the text is no JSON, or is half of a surrogate pair."""
        try:
            plain = json.dumps(json.loads(b'"%b"' % text), ensure_ascii=False)[1:-1].encode()
        except ValueError:
            return []
        return self._spell(plain.replace(b"\x7f", rb"\u007f"))
