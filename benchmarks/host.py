"""The leader's own time for a decode step, which a GPU must not have to wait for: `python benchmarks/host.py`.

Everything on the host is real: scheduling, the upload, reading the tokens, committing them, and the message to the
supervisor. Each graph is replaced by a call that does nothing, as a replay costs the host next to nothing.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import Mock, patch

import torch

from shoal.v1.shard_pb2 import RouterMessage, ShardRequest, TokenSampling
from shoal_shard.engine.startup import Engine
from shoal_shard.link import frame
from shoal_shard.parallel.group import Group, Layout
from shoal_shard.parallel.pod import alone
from shoal_shard.parallel.world import World
from shoal_shard.settings import EngineSettings

STEPS = 200
CONFIG = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 64, "hidden_size": 16,
    "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 256,
}  # fmt: skip


@torch.inference_mode()
def step_times_s(folder: Path, requests: int) -> list[float]:
    settings = EngineSettings(
        str(folder),
        load_format="dummy",
        max_running_requests=requests,
        cuda_graph_bs=(requests,),
        chunked_prefill_size=2**16,
    )
    with patch("shoal_shard.engine.startup.choose_capture", return_value=lambda work: lambda: None):
        leader = Engine(settings, folder, World(0, torch.device("cpu"), Layout(), Group(), Group()), Mock()).leader(
            alone
        )
    sampling = TokenSampling(max_new_tokens=STEPS + 10, top_p=1, repetition_penalty=1)
    # Prompts differ in length, so that requests cross page boundaries in different steps, and in content.
    prompts = [[number % 64, number // 64, *[1] * (number % 16)] for number in range(requests)]
    submitted = [ShardRequest(id=number, prompt_ids=prompt, sampling=sampling) for number, prompt in enumerate(prompts)]
    leader.inbox.receive(1, RouterMessage(submit=submitted))
    times_s = []
    for _ in range(STEPS + 2):
        start = time.perf_counter()
        frame(leader.step())
        times_s.append(time.perf_counter() - start)
    return times_s[2:]


if __name__ == "__main__":
    print("| Requests | Median | 99th percentile |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(CONFIG))
        for requests in (1, 32, 256, 2560):
            cuts = statistics.quantiles(step_times_s(Path(scratch), requests), n=100)
            print(f"| {requests:,} | {cuts[49] * 1e3:.2f} ms | {cuts[98] * 1e3:.2f} ms |", flush=True)
