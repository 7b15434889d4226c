"""Keeps a proof that passed, so that a later start under the same conditions need not repeat it."""

import json
import logging
import platform
from collections.abc import Mapping

import torch

import shoal_kernels
import shoal_shard
from shoal_shard.host.stored import cache_folder, digest, source_digest, write_whole

log = logging.getLogger(__name__)

VERSION = 1


class ProofCache:
    def __init__(self, conditions: Mapping[str, object]) -> None:
        """`conditions` are all that the outcome depends on besides the software, as plain JSON."""
        source = [source_digest(package) for package in (shoal_kernels, shoal_shard)]
        software = {"source": source, "python": platform.python_version(), "torch": str(torch.__version__)}
        self._text = json.dumps({"version": VERSION, "conditions": {**conditions, **software}}, indent=1)
        self.path = cache_folder() / "proofs" / f"{digest(self._text)}.json"

    def holds(self) -> bool:
        try:
            if self.path.read_bytes() == self._text.encode():
                return True
            reason = "is damaged, or is that of another launch"
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            reason = f"cannot be read ({error.strerror})"
        log.warning("The record of an earlier proof, %s, %s. The kernels are proven again.", self.path, reason)
        return False

    def write(self) -> None:
        try:
            write_whole(self.path, self._text)
        except OSError as error:
            log.warning("The next start will prove the kernels again, as %s cannot be written: %s", self.path, error)
