"""One row of the CPU's table: Shoal and llama.cpp serve the same model, and take turns at the same requests."""

import asyncio
import json
import math
import secrets
import statistics
import tempfile
import timeit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from huggingface_hub import snapshot_download

from benchmarks import llama_cpp
from benchmarks.floor import limit_s
from benchmarks.parts import PAIRED_LOADS, PAIRED_MODELS, PEER_FILE_TYPES
from benchmarks.servers import PartFailed, serving
from benchmarks.table import Cell, Pair
from shoal.client import Client
from shoal_cli.bench import report
from shoal_cli.bench.targets import Endpoint, connect, send
from shoal_cli.bench.workloads import Request, Shape, Workload

CONVERTED = Path(".tools/converted")
CONTEXT_TOKENS, STREAMS = 1280, 16
READ_BYTES = 2**29  # far beyond any cache
MODEL_NAME, REQUEST_TIMEOUT_S = "model", 600
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
# Every token of its continuation is far ahead of the next best, so only weights as coarse as 4 bits change the text.
SURE_PROMPT = "The months of the year are January, February, March,"
SCORED_TEXT = Path(__file__).with_name("perplexity.txt")


def compare(
    name: str, ceilings: Mapping[str, Any], repeats: int, serve_flags: Sequence[str], new_log: Callable[[str], Path]
) -> Pair:
    model, _, variant = name.partition("+")
    checkpoint = Path(snapshot_download(PAIRED_MODELS[model], allow_patterns=["*.json", "model.safetensors"]))
    (cache := CONVERTED / f"{model}-{checkpoint.name[:8]}").mkdir(parents=True, exist_ok=True)
    gguf = llama_cpp.converted(checkpoint, PEER_FILE_TYPES[variant], cache)
    flags = ["--model-path", str(_as_gptq(checkpoint, cache) if variant == "int4" else checkpoint)]
    flags += ["--served-model-name", MODEL_NAME, *["--quantization", "int8"] * (variant == "int8")]
    flags += ["--context-length", str(CONTEXT_TOKENS), "--max-running-requests", str(STREAMS), *serve_flags]
    workloads = [Workload(load, [Shape(*lengths)] * count) for load, (count, *lengths) in PAIRED_LOADS.items()]

    with (
        serving([*flags, "--dtype", "bfloat16"], new_log(name)) as shoal,
        llama_cpp.serving(gguf, STREAMS, CONTEXT_TOKENS, ceilings["threads"], new_log(f"{name}.peer")) as peer_url,
    ):
        texts = [asyncio.run(_greedy_text(url)) for url in (shoal.url, peer_url)]
        rates, reads = [], [read_bytes_per_s(ceilings["threads"])]
        for workload in workloads:
            rates.append(take_turns([shoal.url, peer_url], workload, repeats))
            reads.append(read_bytes_per_s(ceilings["threads"]))
        perplexities = {"bfloat16": perplexity(shoal.address)}
    if variant:
        with serving([*flags, "--dtype", "float32"], new_log(f"{name}.float32")) as exact:
            perplexities["float32"] = perplexity(exact.address)

    config = json.loads((checkpoint / "config.json").read_text())
    config["quantization_config"] = {"": None, "int8": {"quant_method": "int8"}, "int4": GPTQ}[variant]
    machine = ceilings["peak_ops_per_s"]["int8" if variant else "float"], max(reads)
    limits = [_counted(each) / limit_s(config, [shape[:2] for shape in each.shapes], *machine) for each in workloads]
    cells = [Cell(*both, limit) for both, limit in zip(rates, limits, strict=True)]
    return Pair(cells, perplexities, texts, max(reads))


def read_bytes_per_s(threads: int) -> float:
    """The fastest of a few passes. A shared machine's rate drifts by the minute, so each row takes its own."""
    shares = np.array_split(np.ones(READ_BYTES // 8, np.int64), threads)
    with ThreadPoolExecutor(threads) as pool:
        return READ_BYTES / min(timeit.repeat(lambda: [*pool.map(np.bitwise_or.reduce, shares)], number=1, repeat=9))


def take_turns(urls: Sequence[str], workload: Workload, repeats: int) -> list[list[float]]:
    """Each server's tokens/s in each round. A round's prompts are new, and who goes first alternates."""
    rates: dict[str, list[float]] = {url: [] for url in urls}
    warm_up = Workload(workload.name, [Shape(8, 2)] * len(workload.shapes))
    for url in urls:
        asyncio.run(_rate(url, warm_up, warm_up.requests(0, None)))
    for repeat in range(repeats):
        requests = workload.requests(secrets.randbits(63), None)
        for url in reversed(urls) if repeat % 2 else urls:
            rates[url].append(asyncio.run(_rate(url, workload, requests)))
        print(f"{workload.name}: {' / '.join(f'{each[-1]:,.1f}' for each in rates.values())} tokens/s", flush=True)
    return list(rates.values())


def perplexity(address: str) -> float:
    with Client(address) as client:
        replies = client.generate(SCORED_TEXT.read_text(), max_new_tokens=1, prompt_logprobs=True)
        return math.exp(-statistics.mean(each.logprob for reply in replies for each in reply.prompt_logprobs))


async def _rate(url: str, workload: Workload, requests: Sequence[Request]) -> float:
    async with connect(Endpoint(f"{url}/v1", REQUEST_TIMEOUT_S, MODEL_NAME)) as target:
        traces = await asyncio.gather(*(send(target, each, REQUEST_TIMEOUT_S) for each in requests))
    run = report.measure(workload, traces, client_cpu_s=0)
    if run.errors:
        raise PartFailed(f"{url} failed requests: {run.errors}")
    return run.tokens_per_s


async def _greedy_text(url: str) -> str:
    body = {"model": MODEL_NAME, "prompt": SURE_PROMPT, "max_tokens": 14, "temperature": 0}
    async with aiohttp.request("POST", f"{url}/v1/completions", json=body, raise_for_status=True) as response:
        return (await response.json())["choices"][0]["text"]


def _counted(workload: Workload) -> int:
    return sum(shape.prompt_tokens if workload.counts == "input" else shape.output_tokens for shape in workload.shapes)


def _as_gptq(checkpoint: Path, cache: Path) -> Path:
    """Rounded to the nearest level, as Q4_0 is."""
    if not (folder := cache / "gptq").exists():
        from tests.support.quantized import save_quantized  # It imports torch, which the other rows can do without.

        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            save_quantized(checkpoint, Path(scratch), GPTQ)[0].rename(folder)
    return folder
