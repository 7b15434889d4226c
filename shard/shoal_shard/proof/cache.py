"""Keeps a proof or a warm-up that passed, so that a later start under the same conditions need not repeat it."""

import logging
from collections.abc import Mapping

import torch

import shoal_kernels
from shoal_shard.host.record import Record
from shoal_shard.host.stored import source_digest

log = logging.getLogger(__name__)


class ProofCache:
    def __init__(self, conditions: Mapping[str, object], folder: str = "proofs") -> None:
        """`conditions` are all that the outcome depends on besides the software, as plain JSON."""
        software = {"kernel source": source_digest(shoal_kernels), "torch": str(torch.__version__)}
        self._record = Record(folder, {**conditions, **software})

    def read(self) -> dict[str, float] | None:
        """What was measured in the pass, if there was one."""
        measured: dict[str, float] | None = self._record.read()
        return measured

    def holds(self) -> bool:
        return self.read() is not None

    def write(self, **measured: float) -> None:
        try:
            self._record.write(measured)
        except OSError as error:
            log.warning("The next start will repeat this work, as %s cannot be written: %s", self._record.path, error)
