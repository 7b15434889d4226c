import os
import random
import shutil
import sysconfig
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import triton
from llguidance import LLMatcher

from shoal_kernels.plain import PlainKernels
from shoal_shard.errors import LaunchError
from shoal_shard.rank import compiling, loading, startup
from shoal_shard.scheduler.grammar import Grammars
from tests.kernels.launches import declared_kernels
from tests.support.card import sized
from tests.support.checkpoints import CONFIGS, write_config, write_toy_config
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.models import EOS_ID
from tests.support.quantized import fp8, gptq, save_quantized
from tests.support.servers import wait_for

INDEX = "model.safetensors.index.json"
# name: (config, changes to it, settings)
SHAPES = {
    "dense": ("qwen3-0.6b", {}, {}),
    "dense without graphs": ("qwen3-0.6b", {}, {"disable_cuda_graph": True}),
    "experts": ("qwen3-30b-a3b", {}, {}),
    "int4": ("qwen3-0.6b", {"quantization_config": gptq(128)}, {}),
    "fp8": ("qwen3-0.6b", {"quantization_config": fp8()}, {}),
    "fp8 experts": ("qwen3-30b-a3b", {"quantization_config": fp8()}, {}),
    "latent attention": ("deepseek-v2-lite", {}, {}),
    "fp8 cache": ("qwen3-0.6b", {}, {"kv_cache_dtype": "fp8"}),
}
OPTIONS = (
    *({}, {"temperature": 1, "top_k": 16}, {"temperature": 1, "top_p": 0.5}, {"logprobs": True}),
    *({"prompt_logprobs": True}, {"repetition_penalty": 1.2, "logit_bias": {1: 2}}),
)


@pytest.fixture
def tiny(tmp_path):
    sizes = {"hidden_size": 32, "head_dim": 16, "num_hidden_layers": 1, "vocab_size": 503, "intermediate_size": 32}
    return write_config(tmp_path, CONFIGS / "qwen3-0.6b", max_position_embeddings=64, **sizes)


def test_a_launch_that_does_not_fit_is_refused_before_its_weights_are_looked_for():
    with pytest.raises(LaunchError, match=r"(?s)rank 0 is .* short.*2.00 GiB free.*would fit:.*--dtype bfloat16"):
        LocalShard(CONFIGS / "qwen3-0.6b", free_memory="2g", dtype="float32")


def test_kernels_compile_while_the_weights_load_and_before_the_pool_is_made(monkeypatch, tiny):
    both_running, events, compilers = threading.Barrier(2, timeout=30), [], set()

    def compile_kernels(*_):
        both_running.wait()
        compilers.add(threading.get_ident())
        events.append("compiled")

    monkeypatch.setattr(PlainKernels, "warm_up", compile_kernels)
    monkeypatch.setattr(PlainKernels, "sample", compile_kernels)
    monkeypatch.setattr(loading, "load_dummy", lambda *_: [both_running.wait() for _ in range(2)])
    monkeypatch.setattr(startup, "assemble", lambda *_: events.append("pool") or Mock(device="cpu"))
    monkeypatch.setattr(startup, "warm_up", Mock(return_value=1.0))
    monkeypatch.setattr(startup.Engine, "leader", Mock())
    LocalShard(tiny, load_format="dummy", plain_kernels=True)
    assert events == ["compiled", "compiled", "pool"]
    assert len(compilers) == 1  # Triton parses as it compiles, which not every Python can do in two threads at once.


def test_a_build_that_writes_files_is_progress(monkeypatch, tiny, tmp_path):
    reporter, folder = Mock(), tmp_path / ".cache" / "flashinfer" / "cached_ops"

    def build(*_):
        folder.mkdir(parents=True)
        for count in (1, 2):
            (folder / f"{count}.o").write_bytes(b"x" * 2**16)
            wait_for(lambda count=count: reporter.tick.call_count >= count, 30)

    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))
    monkeypatch.setattr("tests.support.engine.Mock", lambda: reporter)
    monkeypatch.setattr(loading, "_LOOK_EVERY_S", 0.01)
    monkeypatch.setattr(PlainKernels, "warm_up", build)
    monkeypatch.setattr(startup, "warm_up", Mock(return_value=1.0))
    LocalShard(tiny, load_format="dummy", plain_kernels=True)
    assert reporter.tick.call_count >= 2


def test_the_environments_own_programs_are_found_without_activating_it(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": "/nowhere"})
    for _ in range(2):
        compiling.use_kernel_cache()
    assert os.environ["PATH"].split(os.pathsep) == ["/nowhere", sysconfig.get_path("scripts")]


def test_layers_that_only_the_download_shows_to_be_plain_are_planned_and_loaded_so(monkeypatch, small_model, tmp_path):
    whole, _ = save_quantized(small_model("qwen2"), tmp_path, gptq(), r"q_proj\.weight")
    target, draft = (write_config(tmp_path / name, whole) for name in ("target", "draft"))

    def start(target, draft):
        flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(draft)}
        return LocalShard(target, context_length=32, max_running_requests=1, **flags)

    want = start(whole, whole)
    monkeypatch.setattr(loading, "locate", lambda path, **_: Path(shutil.copytree(whole, path, dirs_exist_ok=True)))
    got = start(target, draft)
    assert got.engine.plan.ranks[0].peak_bytes == want.engine.plan.ranks[0].peak_bytes
    assert got.run(request([5, 6], 4))[0].tokens == want.run(request([5, 6], 4))[0].tokens


def test_a_kernel_that_fails_in_its_thread_fails_the_start(monkeypatch, tiny):
    monkeypatch.setattr(PlainKernels, "warm_up", Mock(side_effect=RuntimeError("ptxas")))
    with pytest.raises(RuntimeError, match="ptxas"):
        LocalShard(tiny, load_format="dummy", plain_kernels=True)


def test_a_download_is_progress_only_while_bytes_arrive(monkeypatch, tmp_path):
    snapshot, reporter = tmp_path / "snapshots" / "commit", Mock()
    snapshot.mkdir(parents=True)
    looks = Mock(wraps=loading._stored_bytes)

    def download(*_, **__):
        for count in (1, 2):
            (tmp_path / "part").write_bytes(b"x" * 2**16 * count)
            wait_for(lambda count=count: reporter.tick.call_count >= count, 30)
        for _ in range(2):  # The first wait lets the last write be seen in full.
            ticks, enough = reporter.tick.call_count, looks.call_count + 3
            wait_for(lambda enough=enough: looks.call_count > enough, 30)
        assert reporter.tick.call_count == ticks
        return snapshot

    for name, value in {"locate": download, "_stored_bytes": looks, "_LOOK_EVERY_S": 0.01}.items():
        monkeypatch.setattr(loading, name, value)
    assert loading.fetch_weights("owner/model", None, snapshot, reporter) == snapshot
    reporter.enter.assert_called_once_with("downloading")


@pytest.mark.parametrize(
    ("present", "downloads"),
    [
        (["model.safetensors"], False),
        ([INDEX, "a.safetensors", "b.safetensors"], False),
        ([INDEX, "a.safetensors"], True),
        (["a.safetensors"], True),
    ],
)
def test_the_hub_is_asked_again_only_if_weights_may_be_missing(monkeypatch, tmp_path, present, downloads):
    for name in present:
        (tmp_path / name).write_text('{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}')
    monkeypatch.setattr(loading, "locate", lambda path, **_: path)
    assert loading.fetch_weights("owner/model", None, tmp_path, Mock()) == (
        "owner/model" if downloads else str(tmp_path)
    )


def test_a_late_compilation_shows_in_the_load_and_the_log(monkeypatch, tiny, caplog):
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", None)
    shard = LocalShard(tiny, load_format="dummy")
    shard.engine.late_compilations.watch()
    triton.knobs.runtime.jit_post_compile_hook(key="key", repr="_decode[num_warps=4]", already_compiled=False)
    shard.run(request([5], 1))
    assert shard.load.late_compilations == 1 and "_decode[num_warps=4]" in caplog.text


def test_a_leader_has_read_its_tokenizer_before_it_can_serve(monkeypatch, tiny):
    serving, read_while_serving = threading.Event(), []
    monkeypatch.setattr(Grammars, "_read_tokenizer", lambda _: read_while_serving.append(serving.wait(0.2)))
    LocalShard(tiny, load_format="dummy")
    serving.set()
    assert read_while_serving == [False]


def late_compilations(folder, longest, options=OPTIONS, device="cuda", **settings):
    """After batches of many sizes, with prompts of up to `longest` tokens."""
    for kernel in declared_kernels().values():
        kernel.device_caches.clear()  # Otherwise an earlier test may have compiled what warm-up misses.
    sizes = {"context_length": longest + 64, "max_total_tokens": 32768, "max_running_requests": sized(48, 18)}
    sizes |= sized({}, {"chunked_prefill_size": 300, "cuda_graph_bs": (1, 2, 16)})
    shard, draw = LocalShard(folder, device, dtype="bfloat16", **sizes, **settings), random.Random(0)
    for batch in sized((1, 1, 2, 3, 15, 16, 17, 32, 48, 70), (1, 2, 17)):
        lengths = [
            draw.choice((1, 16, draw.randint(2, sized(300, 40)), draw.randint(2, longest))) for _ in range(batch)
        ]
        requests = [
            request(random_prompt(n, batch), draw.randint(1, sized(20, 4)), **draw.choice(options)) for n in lengths
        ]
        assert all(answer.tokens for answer in shard.run(*requests))
    return shard.load.late_compilations


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_no_shape_compiles_a_kernel_after_warm_up(tmp_path, name):
    config, changes, settings = SHAPES[name]
    sized(write_config, write_toy_config)(tmp_path, CONFIGS / config, num_hidden_layers=2, **changes)
    assert late_compilations(tmp_path, sized(8000, 150), load_format="dummy", **settings) == 0


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [None, "NEXTN", "STANDALONE", "NGRAM"])
def test_no_tree_of_drafts_or_grammar_compiles_a_kernel_after_warm_up(drafted, algorithm):
    grammar = {"grammar": LLMatcher.grammar_from_regex("([a-f]{2,5}-){6}[0-9]"), "stop_token_ids": [EOS_ID]}
    assert (
        late_compilations(drafted.target, sized(400, 100), (*OPTIONS, grammar), **drafted.flags(algorithm, tree=True))
        == 0
    )
