"""`shoal tune`: measures the first rank's share of a model on one card, with random weights."""

import gc
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec

import torch

from shoal_kernels.attention.choice import PHASES, unsupported_reason
from shoal_kernels.interface import FlashInferError
from shoal_kernels.linear.tiles import ruled_tile
from shoal_shard.checkpoint.config import read_config
from shoal_shard.checkpoint.locate import locate
from shoal_shard.config.capacity import resolve_capacity
from shoal_shard.config.settings import EngineSettings, Option
from shoal_shard.config.traits import CUDA
from shoal_shard.engine.backend import backend_for
from shoal_shard.engine.tuning_table import (
    UNTUNED,
    Tuning,
    UnusableTable,
    is_replaceable,
    read_table,
    table_path,
    write_table,
)
from shoal_shard.errors import LaunchError
from shoal_shard.layers.cache import attention_shapes
from shoal_shard.layers.loader import load_dummy
from shoal_shard.memory.footprint import TELLING_LAYERS, meta_parts
from shoal_shard.models.draft import find_draft
from shoal_shard.models.registry import build_model
from shoal_shard.preflight.findings import enforce
from shoal_shard.preflight.rank import check_device
from shoal_shard.proof.findings import ProofError, worst_by_op
from shoal_shard.proof.trials import Samples
from shoal_shard.rank import flashinfer_builds
from shoal_shard.rank.compiling import use_kernel_cache
from shoal_shard.rank.kernel_choice import Lacks, card_subject, narrow, supports_pdl
from shoal_shard.rank.startup import Tryout
from shoal_shard.rank.tryout import lone_world, try_out
from shoal_shard.tuning import attention, steps, tiles
from shoal_shard.tuning.timing import Deadline, Timing, is_worth_keeping


class Tuner:
    """The table is rewritten after each result, so a run that is cut short keeps what it found."""

    def __init__(self, settings: EngineSettings, show: Callable[[str], None]) -> None:
        use_kernel_cache()
        device = torch.device("cuda", 0)
        backend = backend_for(device)
        self._settings, self._show, self._world = settings, show, lone_world(settings.topology, 0, device)
        self._folder = locate(settings.model.model_path, weights=False, revision=settings.model.revision)
        self._config = config = read_config(self._folder)
        enforce(check_device(settings.kernels, device, backend.dtype(settings, config)))
        self._meta = meta_parts(settings, config, self._world.layout, backend)
        self._parts = replace(self._meta, device=device)
        self._subject = card_subject(settings, config, device)
        self.path = table_path(settings, self._subject)
        self.failed = False  # whether something was wrong, and not only slower
        self._keep(self._earlier_tuning())

    def tune_tiles(self, token_counts: Sequence[int], deadline: Deadline) -> None:
        model = build_model(replace(self._config, layers=min(self._config.layers, TELLING_LAYERS)), self._parts)
        samples, wish = Samples([model]), self._settings.forced("fused-projections")
        for layer in samples.weighted:
            load_dummy(layer)
        fusing = (False, True) if wish is None else (wish,)
        for product, tile, timing in tiles.measure_tiles(samples, self._parts, token_counts, fusing, deadline):
            table = {**self.tuning.tiles, product: tile}
            if ruled := tile == ruled_tile(product):
                del table[product]
            self._keep(replace(self.tuning, tiles=table))
            self._row("tiles", "rule" if ruled else "kept", f"{timing}{'' if ruled else f' with {tile}'}")

    def tune_options(self, options: Sequence[Option], deadline: Deadline) -> None:
        """Each is tried on top of those that were kept before it. An engine that starts has passed the proof."""
        before = None
        for option in options:
            if reason := self._obstacle(option):
                self._row(option, "skipped", reason)
                continue
            if deadline.cuts(option):
                continue
            if option in self.tuning.options:
                self._keep(replace(self.tuning, options=self.tuning.options - {option}))
                before = None
            before = before or self._time_steps(self.tuning)
            candidate = replace(self.tuning, options=self.tuning.options | {option})
            try:
                after = self._time_steps(candidate)
            except ProofError as error:
                self._wrong(
                    option,
                    "\n".join(f"{each.op}: {each.fault}" for each in worst_by_op(error.results) if not each.passed),
                )
                continue
            timings = [Timing(name, before[name], after[name]) for name in before if name in after]
            if kept := is_worth_keeping(timings):
                self._keep(candidate)
                before = after
            self._row(option, "kept" if kept else "off", "; ".join(map(str, timings)))

    def tune_flashinfer(self, deadline: Deadline) -> None:
        settings, config, parts = self._settings, self._config, self._parts
        shapes = attention_shapes(build_model(config, self._meta).caches)
        if found := next(filter(None, (unsupported_reason(shape, parts.kv_dtype) for shape in shapes)), None):
            return self._row("flashinfer", "skipped", f"it cannot serve {found}")
        if settings.kernels.attention_backend or "attention" in settings.kernels.plain_ops:
            return self._row("flashinfer", "skipped", "the flags choose attention's kernels")
        if not find_spec("flashinfer"):
            return self._row("flashinfer", "skipped", 'it is not installed; pip install ".[gpu]" adds it')
        if deadline.cuts("flashinfer"):
            return None
        self._row("flashinfer", "building", "its modules take minutes of nvcc, unless they are on disk")
        gc.collect()  # The last engine that was timed has the card's memory.
        modules = flashinfer_builds.modules_for(config, find_draft(settings, config), parts.kv_dtype)
        context_length = settings.limits.context_within(config.max_context)
        wins = {}
        try:
            attention.build_modules(modules, parts, settings.limits.page_size)
            flashinfer_builds.note_built(self._subject.card, parts.dtype, modules, PHASES)
            capacity = resolve_capacity(settings, context_length, CUDA)
            for case, timing in attention.time_backends(shapes, parts, capacity):
                wins[case] = timing.faster
                self._row("flashinfer", "kept" if timing.faster else "off", str(timing))
        except (FlashInferError, ArithmeticError) as error:
            wins = {}
            self._wrong("flashinfer", str(error))
        return self._keep(replace(self.tuning, flashinfer_wins=wins))

    def _obstacle(self, option: Option) -> str | None:
        if self._settings.forced(option) is not None:
            return "a flag decides it"
        if option == "dependent-launch" and not supports_pdl(self._world.device):
            return "it needs Hopper or later, and a driver for CUDA 12.3"
        if not narrow(self._settings, Tuning(options=frozenset([option])), [])[0].options:
            return "the flags turn graphs off"
        return None

    def _time_steps(self, tuning: Tuning) -> dict[str, float]:
        settings = steps.shrunk(self._settings, self._config.max_context)
        # No option bears on attention, so FlashInfer need not be built for this.
        tuning, _ = narrow(
            settings, tuning, [Lacks(dependent_launch=not supports_pdl(self._world.device), flashinfer=True)]
        )
        return steps.time_steps(try_out(settings, self._folder, self._world, Tryout(tuning)))

    def _earlier_tuning(self) -> Tuning:
        """Parts that this run leaves out keep their earlier results."""
        if not os.path.exists(self.path):  # noqa: PTH110 (never raises)
            return UNTUNED
        try:
            return read_table(self.path, self._subject)
        except UnusableTable as error:
            if self._settings.kernels.tuning_table and not is_replaceable(self.path, self._subject):
                raise LaunchError(f"{self.path} {error}. Delete it, or give --tuning-table another file.") from None
            self._show(f"The table {self.path} {error}, so it is made anew.")
            return UNTUNED

    def _keep(self, tuning: Tuning) -> None:
        self.tuning = tuning
        try:
            write_table(self.path, self._subject, tuning)
        except OSError as error:
            raise LaunchError(
                f"{self.path} cannot be written: {error.strerror}. --tuning-table names another."
            ) from None

    def _wrong(self, part: str, why: str) -> None:
        self.failed = True
        self._row(part, "failed", why)

    def _row(self, part: str, outcome: str, detail: str) -> None:
        self._show(f"{part:22}{outcome:10}{detail}")
