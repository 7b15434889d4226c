"""Runs one rank's trials, and gives every rank the same outcome."""

import logging
import time
from collections.abc import Callable, Sequence

import torch

from shoal_kernels.proof.trial import Trial, type_name
from shoal_kernels.swapped import OPS
from shoal_shard.config.capacity import Capacity
from shoal_shard.config.settings import EngineSettings
from shoal_shard.engine.backend import backend_for
from shoal_shard.engine.runner import Runner
from shoal_shard.host.record import Record
from shoal_shard.layers.loader import load_dummy
from shoal_shard.layers.parts import Parts
from shoal_shard.parallel.world import World
from shoal_shard.proof import replays
from shoal_shard.proof.findings import ProofError, Result
from shoal_shard.proof.trials import Models, Samples, list_trials

log = logging.getLogger(__name__)

_OP_OF = {method: op for op, methods in OPS.items() for method in methods}


class Proof:
    """Every rank must make one, and call its methods in order."""

    def __init__(
        self, settings: EngineSettings, models: Models, parts: Parts, capacity: Capacity, world: World, *, cached: bool
    ) -> None:
        """`settings` are the flags as the user gave them. Unless `cached`, no pass is read or written."""
        self._settings, self._parts, self._capacity, self._world = settings, parts, capacity, world
        backend = backend_for(parts.device)
        self._fingerprint = backend.conditions(parts.kernels)
        self._samples = Samples(models)
        self._trials = list_trials(self._samples, parts, capacity)
        makes_graphs = backend.capture(settings.graphs, parts.kernels).makes_graphs
        self._replays = [*replays.list_replays(capacity)] if makes_graphs else []
        self._record = Record("proofs", self._conditions(models, capacity)) if cached else None
        due = bool(self._trials or self._replays) and not (self._record and self._record.read())
        self.due = world.on_any_rank(due)
        if not self.due and (self._trials or self._replays) and world.rank == settings.topology.local_ranks[0]:
            log.info("An earlier start has proven these kernels on this hardware.")
        self.results: list[Result] = []
        self._spent_s = 0.0

    def check_kernels(self, tick: Callable[[], None]) -> None:
        """Overwrites weights, so it comes before they load. Random ones have no outliers to blur an error, and need
        no memory beside the model's own."""
        for layer in self._samples.weighted if self._trials else ():
            load_dummy(layer)
        self._run(self._trials, tick)

    def check_new_forms(self, tick: Callable[[], None]) -> None:
        """Comes after the weights load, in every start: only they tell whether an act-order matrix can be sorted."""
        tried = {trial.shape for trial in self._trials}
        trials = list_trials(Samples(self._samples.models), self._parts, self._capacity)
        self._run([trial for trial in trials if trial.shape not in tried], tick)

    def check_graphs(self, runner: Runner, tick: Callable[[], None]) -> None:
        """Comes after warm-up, and records the pass."""
        start = time.monotonic()
        for replay in self._replays:
            self._note(replay.op, replay.shape, replay.error(runner), replays.TOLERANCES[self._parts.dtype])
            tick()
        self._agree()
        if self._record:
            self._record.write("passed")
        if self._world.rank == self._settings.topology.local_ranks[0]:
            ops = ", ".join(dict.fromkeys(each.op for each in self.results))
            spent_s = self._spent_s + time.monotonic() - start
            log.info("Proved the kernels in %d trials and %.1f s: %s.", len(self.results), spent_s, ops)

    def _run(self, trials: Sequence[Trial], tick: Callable[[], None]) -> None:
        parts, start = self._parts, time.monotonic()
        for trial in trials:
            try:
                off = trial.error(parts.kernels, parts.dtype, parts.device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                log.exception("The trial of %s failed", _op(trial))
                self._note(_op(trial), trial.shape, float("inf"), trial.tolerance, f"{type(error).__name__}: {error}")
                break  # After a fault, CUDA fails every later call too.
            self._note(_op(trial), trial.shape, off, trial.tolerance)
            tick()
        self._spent_s += time.monotonic() - start
        self._agree()

    def _note(self, op: str, shape: str, error: float, tolerance: float, raised: str = "") -> None:
        where = f"rank {self._world.rank} on {self._parts.device} ({self._fingerprint['hardware']})"
        self.results.append(Result(op, shape, type_name(self._parts.dtype), where, error, tolerance, raised.strip()))

    def _agree(self) -> None:
        everyone = self._world.exchange([each for each in self.results if not each.passed])
        if failures := [Result(*fields) for theirs in everyone for fields in theirs]:
            raise ProofError(self._settings, [*(each for each in self.results if each.passed), *failures])

    def _conditions(self, models: Models, capacity: Capacity) -> dict[str, object]:
        parts, layout = self._parts, self._parts.layout
        graphs = [[len(model.layers) for model in models], layout.shard.size, layout.pod.size]
        return {
            **self._fingerprint,
            "dtype": type_name(parts.dtype),
            "trials": [f"{trial.method}: {trial.shape}" for trial in self._trials],
            "graphs": [repr((self._replays, capacity.drafts)), *graphs] if self._replays else None,
        }


def _op(trial: Trial) -> str:
    return "flashinfer" if trial.library == "FlashInfer" else _OP_OF[trial.method]
