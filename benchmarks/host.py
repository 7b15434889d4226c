"""The leader's own time for a decode step, which a GPU must not have to wait for: `python -m benchmarks.host`.

Everything on the host is real: looking for commands, scheduling, the upload, reading the tokens, committing them, and
the message to the supervisor. Each graph is replaced by a call that does nothing, as a replay costs the host next to
nothing.
"""

import gc
import json
import socket
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock, patch

import torch

from benchmarks.table import print_header, print_row
from shoal.v1.shard_pb2 import RouterMessage, ShardRequest, TokenSampling
from shoal_shard.config.settings import EngineSettings
from shoal_shard.host.link import RankLink
from shoal_shard.parallel.group import Group, Layout
from shoal_shard.parallel.world import World
from shoal_shard.rank.loop import Leader
from shoal_shard.rank.pod import alone
from shoal_shard.rank.startup import Engine

REQUESTS = (1, 32, 256, 2560)
STEPS = 200
UNTIMED_STEPS = 2  # They launch the prefill, and commit it.
CONFIG = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 64, "hidden_size": 16,
    "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 256,
}  # fmt: skip


def main() -> None:
    print_header("Requests", "Median", "99th percentile")
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        Path(scratch, "config.json").write_text(json.dumps(CONFIG))
        for requests in REQUESTS:
            cuts = statistics.quantiles(step_times_s(busy_leader(Path(scratch), requests)), n=100)
            print_row(f"{requests:,}", f"{cuts[49] * 1e3:.2f} ms", f"{cuts[98] * 1e3:.2f} ms")


def busy_leader(folder: Path, requests: int) -> Leader:
    """It has these requests, and ends when they do."""
    settings = EngineSettings(
        str(folder),
        device="cpu",
        load_format="dummy",
        plain_kernels=True,  # so that there is no tape, and the patch below takes the graphs' place
        max_running_requests=requests,
        cuda_graph_bs=(requests,),
        chunked_prefill_size=2**16,
    )
    world = World(0, torch.device("cpu"), Layout(), Group(), Group())
    with patch("shoal_shard.engine.graphs.Capture.__call__", return_value=lambda: None):
        leader = Engine(settings, folder, world, Mock()).leader(alone)
    # The bias keeps the stop token from being drawn, and it is still looked for.
    sampling = TokenSampling(
        max_new_tokens=UNTIMED_STEPS + STEPS, top_p=1, repetition_penalty=1, stop_token_ids=[2], logit_bias={2: -100}
    )
    # Prompts differ in length, so that requests cross page boundaries in different steps, and in content.
    prompts = [[number % 64, number // 64, *[1] * (number % 16)] for number in range(requests)]
    submitted = [ShardRequest(id=number, prompt_ids=prompt, sampling=sampling) for number, prompt in enumerate(prompts)]
    leader.inbox.receive(1, RouterMessage(submit=submitted, watch_cache=True))
    leader.inbox.draining = True
    return leader


def step_times_s(leader: Leader) -> list[float]:
    ours, supervisors = socket.socketpair()
    times_s, start = [], time.perf_counter()

    def tick() -> None:
        nonlocal start
        times_s.append(time.perf_counter() - start)
        with suppress(BlockingIOError):
            supervisors.recv(2**20, socket.MSG_DONTWAIT)
        start = time.perf_counter()

    gc.collect()
    gc.freeze()  # A rank does so before it serves.
    with ours, supervisors:
        leader.serve(RankLink(ours), tick)
    gc.unfreeze()
    return times_s[UNTIMED_STEPS : UNTIMED_STEPS + STEPS]


if __name__ == "__main__":
    main()
