"""Whether NGRAM has anything to draft for a request, as far as the host can tell.

The host must choose a step's width while the step before is in flight. So it goes by the tokens that it has read, and
the device looks up the drafts themselves, from the latest.
"""

from shoal_shard.config.drafts import SHORTEST_MATCH


class Ngrams:
    """The runs of `SHORTEST_MATCH` tokens in one request. Asking costs the same however long it has become."""

    __slots__ = "_hashes", "_length", "_matched"

    def __init__(self) -> None:
        self._hashes: set[int] = set()  # A collision costs a wide step, and changes no token.
        self._length = SHORTEST_MATCH - 1  # the tokens that they cover
        self._matched = False

    def ends_in_a_match(self, tokens: list[int]) -> bool:
        """Whether its last run has occurred before. `tokens` may only grow from one call to the next."""
        for end in range(self._length + 1, len(tokens) + 1):
            ngram = hash(tuple(tokens[end - SHORTEST_MATCH : end]))
            self._length, self._matched = end, ngram in self._hashes
            self._hashes.add(ngram)
        return self._matched
