"""Steers the ranks of a server that a test starts, and can replace them with stand-ins that cost no torch import."""

import os
from pathlib import Path

from tests.support.checkpoints import CONFIGS

STAND_IN_MODEL = CONFIGS / "qwen3-0.6b"


class Switches:
    """Give `env` to the server. A switch holds while it is on:

    - `hold-RANK-PHASE`: the rank stays at the start of that phase.
    - `raise-RANK-PHASE`: the rank raises there.
    - `hang-RANK`: a stand-in that is serving makes no progress.
    - `pause-SHARD`: a stand-in leader makes progress, but takes no step.
    """

    def __init__(self, folder, stand_in=True):
        self._folder = folder
        site = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.env = {"RANK_SWITCHES": str(folder), "PYTHONPATH": os.pathsep.join(site)}
        if stand_in:
            self.on("stand-in")

    def on(self, name):
        (self._folder / name).touch()

    def off(self, name):
        (self._folder / name).unlink()
