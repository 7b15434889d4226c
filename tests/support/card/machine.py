"""The simulated cards of this machine, as every process sees them. It imports no torch."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from tests.support.nvml import nvml_answers

VARIABLE = "SHOAL_TEST_CARDS"
CUDA_VERSION = (12, 6)
CONTEXT_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Machine:
    folder: str  # where each process notes how much it holds of each card
    cards: int = 1
    capability: int = 90
    total_bytes: int = 8 * 2**30
    hollow: bool = (
        False  # It allocates as ever, but computes nothing and reads as zeros. That suits whole large models.
    )

    @classmethod
    def inherited(cls):
        return cls(**json.loads(os.environ[VARIABLE]))

    def environment(self):
        """With this, any Python process finds these cards."""
        site = [str(Path(__file__).parents[1] / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(site)}

    @property
    def name(self):
        return f"Simulated sm_{self.capability}"

    def visible(self):
        """The card behind each of this process's device numbers."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        return list(range(self.cards)) if listed is None else [int(each) for each in listed.split(",") if each]

    def hold(self, card, size):
        """Notes that this process has a context on the card, and `size` bytes besides."""
        note = Path(self.folder, f"{card}-{os.getpid()}")
        with suppress(FileNotFoundError):  # Garbage may be collected after the folder has gone.
            note.touch()
            os.truncate(note, CONTEXT_BYTES + size)  # A sparse file's length is a number that changes atomically.

    def holders(self, card):
        notes = {int(each.name.partition("-")[2]): each for each in Path(self.folder).glob(f"{card}-*")}
        return tuple((pid, note.stat().st_size) for pid, note in notes.items() if psutil.pid_exists(pid))

    def free_bytes(self, card):
        return self.total_bytes - sum(size for _, size in self.holders(card))

    def nvml(self):
        """What takes the place of pynvml's functions."""
        cuda = 1000 * CUDA_VERSION[0] + 10 * CUDA_VERSION[1]
        return nvml_answers([_NvmlCard(self, card) for card in range(self.cards)], "560.35.03", cuda)


class _NvmlCard:
    def __init__(self, machine, card):
        self.uuid, self.name, self.capability = f"GPU-{card}", machine.name, divmod(machine.capability, 10)
        self.total_bytes, self._machine, self._card = machine.total_bytes, machine, card

    @property
    def free_bytes(self):
        return self._machine.free_bytes(self._card)

    @property
    def processes(self):
        return self._machine.holders(self._card)
