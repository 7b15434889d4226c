"""Grammars: compiled beside the step loop, and turned into a bit mask of allowed tokens for each draw."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from copy import copy
from dataclasses import dataclass

import llguidance
import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from shoal.grammars import MAX_GRAMMAR_BYTES, grammar_threads
from shoal.limits import InvalidRequest
from shoal.v1.common_pb2 import ModelInfo
from shoal_shard.scheduler.escapes import Respelling, allow, find_respellings, takes
from shoal_shard.scheduler.pattern_escapes import OpenEscape, PatternEscapes

_LIMITS = {  # by what llguidance says on reaching one
    "too many expressions": "the lexer's work for one token",
    "too many states": "the lexer's states",
    "Too many items": "the parser's work for one token",
    "Current row has": "the ways to read one text",
}


@dataclass(frozen=True)
class Spellings:
    """The ways to spell a JSON string that llguidance lacks."""

    respellings: Sequence[Respelling]
    in_patterns: PatternEscapes


class Constraint:
    """Where one request stands in its grammar. `spellings` is None if that has no JSON."""

    def __init__(self, matcher: LLMatcher, eos_ids: frozenset[int], spellings: Spellings | None) -> None:
        self.matcher = matcher
        self._eos_ids = eos_ids
        self._spellings = spellings
        self._escape: OpenEscape | None = None

    def advance(self, token: int) -> str | None:
        """Returns what went wrong, if the grammar cannot go on."""
        # A failed matcher allows only the end of sequence, and then pretends to take it. If it was a draft's copy that
        # failed, this one finds out by computing the same mask.
        if token in self._eos_ids:
            self.matcher.compute_bitmask()
        if self._spellings is None:
            self.matcher.consume_token(token)
        else:
            self._read_json(token, self._spellings.in_patterns)
        return _problem(self.matcher) if self.matcher.is_error() else None

    def amend(self, mask: NDArray[np.int32]) -> None:
        """Turns the matcher's mask into the request's."""
        if self._spellings is None:
            return
        for respelling in self._spellings.respellings:
            respelling.allow(self.matcher, mask)
        if self._escape:
            if self._is_past_backslash:
                mask.fill(0)
            allow(mask, filter(self._longer_escape, self._spellings.in_patterns.continuations))

    def after_drafts(self, paths: Sequence[Sequence[int]], tokens: Sequence[int]) -> list["Constraint | None"]:
        """The state at each node of a tree. None is a node without a draft, or one that the grammar rules out."""
        states: list[Constraint | None] = [self]
        for path, token in zip(paths[1:], tokens[1:], strict=True):
            nodes = 0, *(node for node in path if node >= 0)
            state = states[nodes[-2]] if len(nodes) > 1 else None
            states.append(state and state._after(token))
        return states

    def _after(self, token: int) -> "Constraint | None":
        fits_matcher = not self._is_past_backslash and takes(self.matcher, self._as_matched(token))
        if not (fits_matcher or self._longer_escape(token)):
            return None
        after = copy(self)
        after.matcher = self.matcher.deep_copy()
        return None if after.advance(token) else after

    def _read_json(self, token: int, escapes: PatternEscapes) -> None:
        self._escape = self._longer_escape(token)
        if self._escape is None:
            self._escape = escapes.opened(self.matcher, token)
            for each in self._as_matched(token):
                self.matcher.consume_token(each)
        elif self._escape.is_whole:
            self.matcher, self._escape = escapes.closed(self._escape), None

    @property
    def _is_past_backslash(self) -> bool:
        """Then only the open escape knows what may follow."""
        return self._escape is not None and len(self._escape.text) > 1

    def _longer_escape(self, token: int) -> OpenEscape | None:
        if self._escape is None or self._spellings is None:
            return None
        return self._spellings.in_patterns.continued(self._escape, token)

    def _as_matched(self, token: int) -> list[int]:
        for respelling in self._spellings.respellings if self._spellings else ():
            if stand_in := respelling.stand_in(self.matcher, token):
                return stand_in
        return [token]


class Grammars:
    def __init__(self, tokenizer_json: bytes | None, model: ModelInfo) -> None:
        self._tokenizer_json = tokenizer_json
        self._model = model
        self._compilers = grammar_threads()
        self._executor = llguidance.LLExecutor()
        self._tokenizer = self._compilers.submit(self._read_tokenizer)
        # Reading it holds the GIL for a second or so, which would freeze a shard that had begun to serve. If it
        # fails, only requests with a grammar are told.
        wait([self._tokenizer])

    def start(self, grammar: str, output_ids: Sequence[int]) -> Future[Constraint]:
        """The future raises InvalidRequest if the grammar is bad."""
        return self._compilers.submit(self._start, grammar, list(output_ids))

    def masks(self, states: Sequence[Constraint | None]) -> NDArray[np.int32]:
        masks = allocate_token_bitmask(len(states), self._model.vocab_size)
        if live := [(state, index) for index, state in enumerate(states) if state is not None]:
            fill_next_token_bitmask_par(self._executor, [(state.matcher, index) for state, index in live], masks)
        for state, index in live:
            state.amend(masks[index])
        return masks

    def _read_tokenizer(self) -> tuple[llguidance.LLTokenizer, Spellings]:
        if self._tokenizer_json is None or not self._model.eos_token_ids:
            raise InvalidRequest("grammar", "needs a checkpoint with a tokenizer.json and an end-of-sequence token")
        try:
            tokenizer = llguidance.LLTokenizer(
                self._tokenizer_json.decode(), self._model.vocab_size, list(self._model.eos_token_ids)
            )
        except ValueError as error:
            raise InvalidRequest("grammar", f"cannot be used with this model's tokenizer: {error}") from None
        return tokenizer, Spellings(find_respellings(tokenizer), PatternEscapes(tokenizer))

    def _start(self, grammar: str, output_ids: list[int]) -> Constraint:
        if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
            raise InvalidRequest("grammar", f"has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}")
        tokenizer, spellings = self._tokenizer.result()
        # Compiling takes milliseconds, and a cached matcher would not do: its copies share one lexer, which grows with
        # every text that any of them reads, and fails them all when it reaches a limit.
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        constraint = Constraint(
            matcher, frozenset(self._model.eos_token_ids), spellings if "%json" in grammar else None
        )
        if not any(map(constraint.advance, output_ids)):
            constraint.matcher.compute_bitmask()  # The first mask is slow, and finds a grammar that allows nothing.
        if constraint.matcher.is_error():
            raise InvalidRequest("grammar", f"cannot be used: {_problem(constraint.matcher)}")
        return constraint


def _problem(matcher: LLMatcher) -> str:
    problem = matcher.get_error().partition("\n")[0][:500]  # The rest is a dump of the parser's state.
    for sign, limit in _LIMITS.items():
        if sign in problem:
            advice = "Use smaller repeat counts, and alternatives that cannot match the same text"
            return f"it is past llguidance's limit on {limit} ({problem}). {advice}"
    return problem
