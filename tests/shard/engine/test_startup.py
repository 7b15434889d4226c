import random
import threading
from unittest.mock import Mock

import pytest
import triton

from shoal_kernels.plain import PlainKernels
from shoal_shard.engine import loading, startup
from shoal_shard.errors import LaunchError
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.servers import wait_for


@pytest.fixture
def tiny(tmp_path):
    sizes = {"hidden_size": 32, "head_dim": 16, "num_hidden_layers": 1, "vocab_size": 503, "intermediate_size": 32}
    return write_config(tmp_path, CONFIGS / "qwen3-0.6b", max_position_embeddings=64, **sizes)


def test_a_launch_that_does_not_fit_is_refused_before_its_weights_are_looked_for():
    with pytest.raises(LaunchError, match=r"(?s)rank 0 is .* short.*2.00 GiB free.*would fit:.*--dtype bfloat16"):
        LocalShard(CONFIGS / "qwen3-0.6b", free_memory="2g")


def test_kernels_warm_up_while_the_weights_load(monkeypatch, tiny):
    both_running = threading.Barrier(2, timeout=30)
    monkeypatch.setattr(PlainKernels, "warm_up", lambda *_: both_running.wait())
    monkeypatch.setattr(startup, "load_dummy", Mock(side_effect=lambda _: both_running.wait()))
    monkeypatch.setattr(startup, "warm_up", Mock())
    LocalShard(tiny, load_format="dummy")
    assert startup.load_dummy.called and not both_running.broken


def test_a_kernel_that_fails_in_its_thread_fails_the_start(monkeypatch, tiny):
    monkeypatch.setattr(PlainKernels, "warm_up", Mock(side_effect=RuntimeError("ptxas")))
    with pytest.raises(RuntimeError, match="ptxas"):
        LocalShard(tiny, load_format="dummy")


def test_a_download_is_progress_only_while_bytes_arrive(monkeypatch, tmp_path):
    snapshot, reporter = tmp_path / "snapshots" / "commit", Mock()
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


def test_a_late_compilation_shows_in_the_load_and_the_log(monkeypatch, tiny, caplog):
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", None)
    shard = LocalShard(tiny, load_format="dummy")
    shard.engine.late_compilations.watch()
    triton.knobs.runtime.jit_post_compile_hook(key="key", repr="_decode[num_warps=4]", already_compiled=False)
    shard.run(request([5], 1))
    assert shard.load.late_compilations == 1 and "_decode[num_warps=4]" in caplog.text


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("graphs", [True, False])
def test_no_shape_compiles_a_kernel_after_warm_up(graphs):
    flags = {"context_length": 8192, "max_total_tokens": 32768, "max_running_requests": 48, "load_format": "dummy"}
    shard = LocalShard(CONFIGS / "qwen3-0.6b", "cuda", disable_cuda_graph=not graphs, **flags)
    draw = random.Random(0)
    options = [{}, {"temperature": 1, "top_k": 16}, {"temperature": 1, "top_p": 0.5}, {"logprobs": True}]
    options += [{"prompt_logprobs": True}, {"repetition_penalty": 1.2, "logit_bias": {1: 2}}]
    for batch in (1, 1, 2, 3, 15, 16, 17, 32, 48, 70):
        lengths = [draw.choice((1, 16, draw.randint(2, 300), draw.randint(2, 8000))) for _ in range(batch)]
        shard.run(*(request(random_prompt(n, batch), draw.randint(1, 20), **draw.choice(options)) for n in lengths))
    assert shard.load.late_compilations == 0
