"""A step with three NextN drafts against a plain step, at batch 1: `python -m benchmarks.nextn`.

The model has DeepSeek-V2-Lite's shape and dummy weights, so drafts are seldom accepted, and steps are compared by the
bytes of weights that they read in a second. Needs a GPU.
"""

import gc
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from shoal_shard.engine.warmup import warm_up
from shoal_shard.layers.moe import MixtureOfExperts
from shoal_shard.models.llama import LlamaLayer
from shoal_shard.models.nextn import NEXTN, NextN
from shoal_shard.models.registry import read_config
from tests.support.card import sized
from tests.support.checkpoints import CONFIGS, write_config, write_toy_config
from tests.support.engine import LocalShard, random_prompt, request

DRAFTS = 3
BANDWIDTH_BAR, WARM_UP_BAR_S = 0.8, 20
SETTLING_STEPS, STEPS = sized((8, 100), (3, 2))


def decoding(folder: Path, **settings: Any) -> tuple[LocalShard, float]:
    """A shard that is some steps into one request, and the seconds that its warm-up took, capture included."""
    gc.collect()  # The card has room for one shard at a time.
    torch.cuda.empty_cache()
    times_s = []

    def timed(*arguments: Any) -> float:
        start = time.perf_counter()
        slowest_s = warm_up(*arguments)
        times_s.append(time.perf_counter() - start)
        return slowest_s

    new_tokens = (DRAFTS + 1) * (SETTLING_STEPS + STEPS + 2)
    settings |= {"context_length": sized(4096, 192), "max_total_tokens": 16384, "max_running_requests": sized(32, 1)}
    with patch("shoal_shard.rank.startup.warm_up", timed):
        shard = LocalShard(folder, "cuda", load_format="dummy", dtype="bfloat16", **settings)
    shard.submit(request(random_prompt(128), new_tokens))
    run(shard, SETTLING_STEPS)
    return shard, times_s[0]


def run(shard: LocalShard, steps: int) -> float:
    """The seconds that a step took."""
    start = time.perf_counter()
    for _ in range(steps):
        shard.step()
    torch.cuda.synchronize()
    assert shard.load.running_requests == 1
    return (time.perf_counter() - start) / steps


def size_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def step_bytes(folder: Path, drafts: int, **settings: Any) -> float:
    """The weights that an average step reads. It runs without graphs, to see which experts the tokens choose."""
    shard, _ = decoding(folder, disable_cuda_graph=True, **settings)
    read_bytes = 0
    partial_sum = MixtureOfExperts.partial_sum

    def count(layer: nn.Module, _: object) -> None:
        nonlocal read_bytes
        if isinstance(layer, LlamaLayer):
            read_bytes += size_bytes(layer.parameters())
        elif isinstance(layer, NextN):
            read_bytes += size_bytes(layer.merge.parameters())

    def discount_idle(block: MixtureOfExperts, hidden: Tensor) -> Tensor:
        nonlocal read_bytes
        ids, _ = block.parts.kernels.route(hidden, block.router.tensor, block.bias, block.routing)
        idle = block.held.size - len(ids.unique())
        read_bytes -= size_bytes(block.registered.parameters()) * idle // block.held.size
        return partial_sum(block, hidden)

    with (
        nn.modules.module.register_module_forward_pre_hook(count),
        patch.object(MixtureOfExperts, "partial_sum", discount_idle),
    ):
        run(shard, STEPS)
    config = read_config(folder)
    return read_bytes / STEPS + (1 + drafts) * config.vocab_size * config.hidden_size * torch.bfloat16.itemsize


def measure(name: str, folder: Path, drafts: int, **settings: Any) -> tuple[float, float]:
    """Prints a row, and returns the bytes a second and the seconds of warm-up."""
    read_bytes = step_bytes(folder, drafts, **settings)  # This compiles the kernels too.
    shard, warm_up_s = decoding(folder, **settings)
    step_s = run(shard, STEPS)
    rate = read_bytes / step_s
    print(f"| {name} | {read_bytes / 1e6:,.2f} | {step_s * 1e3:.2f} | {rate / 1e9:,.2f} | {warm_up_s:.1f} |")
    return rate, warm_up_s


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        target = sized(write_config, write_toy_config)(Path(scratch, "target"), CONFIGS / "deepseek-v2-lite")
        routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
        draft = write_config(Path(scratch, "draft"), target, architectures=[NEXTN], num_hidden_layers=1, **routing)
        print("| Step | MB of weights | ms | GB/s | Warm-up, s |\n|---|---:|---:|---:|---:|")
        plain_rate, _ = measure("plain", target, 0)
        rate, warm_up_s = measure(
            f"{DRAFTS} drafts", target, DRAFTS, speculative_algorithm="NEXTN", speculative_draft_model_path=str(draft),
            speculative_num_steps=DRAFTS, speculative_eagle_topk=1, speculative_num_draft_tokens=DRAFTS + 1,
        )  # fmt: skip
    print(f"\nWith drafts, a step has {rate / plain_rate:.0%} of the plain bandwidth; the bar is {BANDWIDTH_BAR:.0%}.")
    print(f"Warm-up with capture took {warm_up_s:.1f} s once the kernels were compiled; the bar is {WARM_UP_BAR_S} s.")


if __name__ == "__main__":
    main()
