"""Runs one rank's engine on the meta device, to see what it allocates."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.config.capacity import Capacity
from shoal_shard.engine.assembly import assemble
from shoal_shard.engine.graphs import Capture, Gapped, Work
from shoal_shard.engine.runner import Runner
from shoal_shard.engine.warmup import dummy_step, launch_alone
from shoal_shard.layers.parts import Parts
from shoal_shard.memory.tracker import MemoryTracker
from shoal_shard.models.model import Model


class MetaEngine:
    """A search asks about many capacities, and most differ in nothing that a given run depends on. So each run is
    made, and remembered, for a capacity with no more than that in it. None of them depends on the context."""

    def __init__(self, models: Sequence[Model], config: ModelConfig, parts: Parts) -> None:
        """The target and any draft must have `MetaKernels`, as `parts` does. They lose their repeated layers."""
        self._models, self._config, self._parts = models, config, parts
        self._peak_bytes = cache(self._track)
        for model in models:
            _drop_repeated_layers(model)

    def buffer_bytes(self, capacity: Capacity) -> int:
        """What the engine keeps beside its weights, when the pool has only the padding's page."""
        with (tracker := MemoryTracker()):
            _kept = self._runner(capacity)
        return tracker.live_bytes

    def step_bytes(self, capacity: Capacity) -> int:
        """The peak of a step in which every request decodes, and one more brings all the prefill."""
        return self._peak_bytes(_launch, _bare(capacity, capacity.running_requests + 1, capacity.prefill_tokens))

    def graph_bytes(self, capacity: Capacity) -> int:
        """The decode graphs share one private pool, which the largest of them sizes."""
        return self._peak_bytes(_capture, replace(_bare(capacity, capacity.buckets[-1]), buckets=capacity.buckets[-1:]))

    def piecewise_bytes(self, capacity: Capacity) -> int:
        return self._peak_bytes(_capture_piecewise, replace(_bare(capacity), token_buckets=capacity.token_buckets[-1:]))

    def _track(self, run: Callable[[Runner], object], capacity: Capacity) -> int:
        with MemoryTracker():  # Assembling needs its shapes too.
            runner = self._runner(capacity)
        with (tracker := MemoryTracker()):
            run(runner)
        return tracker.peak_bytes

    def _runner(self, capacity: Capacity) -> Runner:
        target, draft, *_ = *self._models, None
        stages = assemble(target, draft, self._config, self._parts, capacity, pages=0)
        return Runner(stages, capacity, 0, self._parts.layout.pod.size // self._parts.layout.shard.size)


class _RunOnce(Capture):
    def __call__(self, work: Work) -> Work:
        work()
        return work

    def piecewise(self, work: Gapped) -> Gapped:
        work(lambda *_: None)
        return work


def _bare(capacity: Capacity, requests: int = 1, prefill_tokens: int = 1) -> Capacity:
    """Without graphs, and with a context that is just long enough for the prefill to be one chunk."""
    return replace(
        capacity,
        context_length=prefill_tokens,
        running_requests=requests,
        prefill_tokens=prefill_tokens,
        buckets=(),
        token_buckets=(),
    )


def _launch(runner: Runner) -> None:
    launch_alone(runner, dummy_step(runner.capacity, runner.capacity.step_tokens))


def _capture(runner: Runner) -> None:
    runner.capture(runner.capacity.buckets[-1], _RunOnce())


def _capture_piecewise(runner: Runner) -> None:
    runner.capture_piecewise(runner.capacity.token_buckets[-1], _RunOnce())


def _drop_repeated_layers(model: Model) -> None:
    """Layers with the same shapes of weights take the same memory, but for the first, which starts the stream."""
    first, *others = model.layers
    kinds = {tuple((each.shape, each.dtype) for each in layer.parameters()): layer for layer in others}
    del model.layers[:]
    model.layers.extend([first, *kinds.values()])
