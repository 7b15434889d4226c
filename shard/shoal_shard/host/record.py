"""An outcome that one start keeps for later ones, for as long as all that it depends on stays the same."""

import json
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import shoal_shard
from shoal_shard.host.stored import cache_folder, digest, package_version, source_digest, write_whole

log = logging.getLogger(__name__)

VERSION = 2


class Record:
    def __init__(self, folder: str, conditions: Mapping[str, object]) -> None:
        """`conditions` are all that the outcome depends on besides Python, torch and this package, as plain JSON."""
        software = {"python": sys.version, "torch": package_version("torch"), "source": source_digest(shoal_shard)}
        self._key = {"version": VERSION, "conditions": {**conditions, **software}}
        self.path = cache_folder() / folder / f"{digest(json.dumps(self._key))}.json"

    def read(self) -> Any:
        """The outcome, or None if there is none to be trusted."""
        try:
            stored = self.path.read_bytes()
            with suppress(ValueError, TypeError, KeyError):
                if stored == self._text(outcome := json.loads(stored)["outcome"]).encode():
                    return outcome
            reason = "is damaged, or is that of another launch"
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            reason = f"cannot be read ({error.strerror})"
        log.warning("The record of an earlier start, %s, %s. Its work is done again.", self.path, reason)
        return None

    def write(self, outcome: object) -> None:
        try:
            write_whole(self.path, self._text(outcome))
        except OSError as error:
            log.warning("The next start will repeat this work, as %s cannot be written: %s", self.path, error)

    def _text(self, outcome: object) -> str:
        return json.dumps(self._key | {"outcome": outcome, "checksum": digest(json.dumps(outcome))}, indent=1)


def ask_transformers(ask: Callable[..., object], *arguments: object) -> Any:
    """What a pure function of plain JSON returns, as JSON. Once that is on record, transformers is not imported."""
    conditions = {"question": ask.__qualname__, "arguments": arguments, "transformers": package_version("transformers")}
    if (answer := (record := Record("transformers", conditions)).read()) is None:
        record.write(answer := json.loads(json.dumps(ask(*arguments))))
    return answer
