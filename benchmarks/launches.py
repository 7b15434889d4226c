"""Counts the kernels that one decode step launches on a GPU, and needs none: `python -m benchmarks.launches`.

The engine's own stages run on tensors without contents. Each Triton launch counts as one, and so does each torch
operation that writes memory, though cuBLAS and torch's indexing sometimes take two.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from shoal_kernels.gpu import GpuKernels
from shoal_shard.config.capacity import resolve_capacity
from shoal_shard.config.settings import EngineSettings
from shoal_shard.config.traits import CUDA
from shoal_shard.device.builder import decode_inputs
from shoal_shard.engine.assembly import assemble
from shoal_shard.engine.backend import backend_for
from shoal_shard.memory.footprint import meta_parts
from shoal_shard.models.registry import build_model, read_config
from shoal_shard.parallel.group import Layout

CONFIGS = Path(__file__).resolve().parents[1] / "tests/data/configs"
MODELS = ("qwen3-8b", "qwen3-0.6b", "qwen3-30b-a3b", "deepseek-v2-lite", "qwen2.5-72b-gptq-int4")
BATCHES = (1, 32)
WRITING_NOTHING = frozenset(("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"))


@dataclass(frozen=True)
class Launches:
    """The names of what a step launches, in order."""

    layers: list[list[str]]
    outside: list[str]  # the step's inputs, the embedding, the last norm, the head, sampling and settling

    @property
    def per_layer(self) -> int:
        """In the last layer, since a model with experts may begin with dense ones."""
        return len(self.layers[-1])

    @property
    def total(self) -> int:
        return sum(map(len, self.layers)) + len(self.outside)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = Launches([], [])
        self._names = self.launches.outside

    def enter_layer(self, *_: object) -> None:
        self._names = []
        self.launches.layers.append(self._names)

    def leave_layer(self, *_: object) -> None:
        self._names = self.launches.outside

    def launcher(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: self._names.append(name)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result, name = operation(*arguments, **options or {}), operation.overloadpacket.__name__
        if not (operation.is_view or name in WRITING_NOTHING or (isinstance(result, Tensor) and not result.numel())):
            self._names.append(f"torch.{name}")
        return result


@torch.no_grad()
def count_launches(folder: Path, batch: int, *, fused: bool) -> Launches:
    """For the graphs of a step of `batch` requests, on one rank. `fused` is `--enable-fused-projections`."""
    settings, config = EngineSettings(str(folder)), read_config(folder)
    parts = replace(
        meta_parts(settings, config, Layout(), backend_for("cuda")), kernels=GpuKernels(fused_projections=fused)
    )
    capacity, model = resolve_capacity(settings, config.max_context, CUDA), build_model(config, parts)
    stages, recorder = assemble([model], config, parts, capacity, 1).stages, _Recorder()
    inputs = decode_inputs(torch.empty(batch, dtype=torch.int32, device="meta"), 1, capacity.row_length, (batch,))
    for layer in model.layers:
        layer.register_forward_pre_hook(recorder.enter_layer)
        layer.register_forward_hook(recorder.leave_layer)
    with recorder, patch("triton.runtime.KernelInterface.__getitem__", lambda own, _: recorder.launcher(own.__name__)):
        stages.forward(inputs, None)
        stages.sample(inputs)
        stages.settle(inputs)
    return recorder.launches


def table_lines(*, names: bool = False) -> Iterator[str]:
    """Markdown. Each cell gives the count by default, and then with fused projections."""
    yield "| Model | Batch | In a layer | Outside the layers | In all |"
    yield "|---|---|---|---|---|"
    for model in MODELS:
        for batch in BATCHES:
            usual, fused = both = [count_launches(CONFIGS / model, batch, fused=each) for each in (False, True)]
            counts = [(each.per_layer, len(each.outside), each.total) for each in both]
            yield f"| {model} | {batch} | {' | '.join(f'{a} / {b}' for a, b in zip(*counts, strict=True))} |"
            if names:
                yield f"    layer: {' '.join(usual.layers[-1])}\n    fused: {' '.join(fused.layers[-1])}"
                yield f"    outside: {dict(Counter(usual.outside))}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", action="store_true", help="list the launches under each row")
    print("Launches by default / with --enable-fused-projections\n")
    print(*table_lines(names=parser.parse_args().names), sep="\n")
