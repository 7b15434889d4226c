"""Turns tokens into text as they come.

Tokens are looked up as bytes and fed to a UTF-8 decoder, which holds back three bytes at most. So a token costs the
same however long the text is, and whether or not it is valid UTF-8.
"""

import codecs
from collections.abc import Iterable, Sequence
from itertools import islice

from shoal_router.text.tokenizer import TokenBytes, Tokenizer

_MAX_PENDING_BYTES = 3


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = (), token_bytes: TokenBytes | None = None) -> None:
        """`after` holds the tokens that the text continues, if any. By default, `token_bytes` hide special tokens."""
        self._token_bytes = tokenizer.visible_bytes if token_bytes is None else token_bytes
        self._pending = b""
        self._drop_space = tokenizer.drops_first_space
        # They decide whether a first space is real, and may end in the middle of a character.
        last_visible = list(islice(filter(self._token_bytes.__getitem__, reversed(after)), _MAX_PENDING_BYTES))
        self.add(*reversed(last_visible))

    def add(self, *token_ids: int) -> str:
        """The characters that these tokens complete."""
        data = self._pending + b"".join(map(self._token_bytes.__getitem__, token_ids))
        if self._drop_space and data:
            self._drop_space = False
            data = data.removeprefix(b" ")
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD, if the text ends in the middle of a character."""
        data, self._pending = self._pending, b""
        return data.decode(errors="replace")


def detokenize(tokenizer: Tokenizer, token_ids: Iterable[int], show_special_tokens: bool) -> str:
    detokenizer = Detokenizer(tokenizer, token_bytes=tokenizer.token_bytes if show_special_tokens else None)
    return "".join(map(detokenizer.add, token_ids)) + detokenizer.flush()
