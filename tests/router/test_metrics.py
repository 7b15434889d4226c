"""What an operator sees of requests: usage, ids, metrics and the dashboard."""

import json
import logging
import re
from contextlib import closing
from pathlib import Path

import pytest

from shoal import ShoalError
from shoal.v1.common_pb2 import RankStatus
from tests.router.harness import open_stream, wait_until

DASHBOARD = Path(__file__).parents[2] / "deploy/grafana/shoal.json"
GPU = RankStatus(host="a", device="cuda:0", gpu_memory_used_bytes=3, gpu_memory_total_bytes=8, gpu_utilization=0.5)


def test_drafts_count_only_over_the_tokens_that_were_delivered(harness):
    # Steps of three tokens: two accepted drafts, then one that replaced five rejected ones.
    shard = harness.shard(script=range(30, 60), tokens_per_step=3, rejected_drafts=5)
    router = harness.router(shard)
    # The shard is not told of the stop token, so it overruns as it would a stop string.
    shard.observer = lambda message: [request.sampling.ClearField("stop_token_ids") for request in message.submit]
    usage = list(router.client.generate(token_ids=[5], stop_token_ids=[33]))[-1].usage
    assert (usage.completion_tokens, usage.accepted_drafts, usage.rejected_drafts) == (4, 3, 5)
    details = router.http("/v1/completions", {"prompt": [5], "max_tokens": 6})[1]["usage"]["completion_tokens_details"]
    assert details == {"reasoning_tokens": 0, "accepted_prediction_tokens": 4, "rejected_prediction_tokens": 10}


@pytest.mark.parametrize("headers", [{}, {"X-Request-Id": "Root=1-abc"}])
def test_one_id_names_a_request_in_the_reply_in_the_log_and_to_the_shard(harness, caplog, headers):
    caplog.set_level(logging.INFO, "shoal_router")
    shard = harness.shard()
    router = harness.router(shard)
    with closing(router.send("/v1/completions", {"prompt": [5]}, headers)) as connection:
        response = connection.getresponse()
        request_id = json.load(response)["id"]
    assert request_id == response.headers["x-request-id"] == shard.submitted[0].request_id
    assert request_id == headers.get("X-Request-Id", request_id)
    assert f"Request {request_id} ended: length, shard {shard.address}, 1 prompt tokens" in caplog.text
    assert list(router.client.generate(token_ids=[5], max_new_tokens=1, request_id="mine"))[-1].request_id == "mine"
    for bad in "two words", "x" * 129:
        assert router.http("/v1/completions", {"prompt": [5]}, {"X-Request-Id": bad})[0] == 400


def test_limits_are_met_before_a_prompt_is_read(harness):
    """The model has no tokenizer, so reading the prompt would be refused for another reason."""
    router = harness.router(harness.shard(script=[30]), max_streams=1)
    messages = [{"role": "user", "content": ""}] * 8193
    for fields, message in (
        ({"messages": messages}, "messages has 8193 entries"),
        ({"prompt": "a", "logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias has 1025 entries"),
        ({"prompt": "a" * 2**25}, "RESOURCE_EXHAUSTED.*larger than max"),
    ):
        with pytest.raises(ShoalError, match=message):
            list(router.client.generate(**fields))
    assert "at most 8192" in router.http("/v1/chat/completions", {"messages": messages})[1]["error"]["message"]
    with closing(open_stream(router)):
        assert router.http("/v1/completions", {"prompt": "a"})[0] == 429


@pytest.fixture
def busy(harness):
    """A router's metrics, once it has served, refused and lost a request."""
    shard = harness.shard(script=range(30, 40), cached_tokens=2, ranks=[GPU, RankStatus(device="cpu")])
    router = harness.router(shard)
    list(router.client.generate(token_ids=[5, 6, 7], max_new_tokens=8))
    router.http("/v1/completions", {"prompt": [5], "top_p": 7})
    shard.script = [30]
    open_stream(router).close()
    wait_until(lambda: not router.client.status().open_streams)
    with closing(open_stream(router)):
        wait_until(lambda: router.metrics().get(("shoal_shard_running_requests", shard.address)) == 1)
        return router.metrics()


def test_the_figures_follow_the_requests(busy):
    outcomes = {key[1]: count for key, count in busy.items() if key[0] == "shoal_requests_total" and count}
    assert outcomes == {"length": 1, "invalid_argument": 1, "cancelled": 1}
    expected = {"open_streams": 1, "prompt_tokens_total": 4, "cached_tokens_total": 4, "output_tokens_total": 10}
    assert {name: busy[f"shoal_{name}",] for name in expected} == expected
    assert busy["shoal_time_to_first_token_seconds_count",] == 3
    assert 0 < busy["shoal_time_to_first_token_seconds_sum",] < 90
    assert {key: value for key, value in busy.items() if key[0].startswith("shoal_gpu")} == {
        ("shoal_gpu_memory_used_bytes", "cuda:0", "a"): 3,
        ("shoal_gpu_memory_total_bytes", "cuda:0", "a"): 8,
        ("shoal_gpu_utilization", "cuda:0", "a"): 0.5,
    }


def test_tokens_after_the_first_response_share_the_time_since_the_one_before(harness):
    shard = harness.shard(script=[30], tokens_per_step=4)
    router = harness.router(shard)
    stream = open_stream(router)
    shard.script = [30, 31, 32, 33, 2]
    list(stream)
    assert router.metrics()["shoal_inter_token_latency_seconds_bucket", "+Inf"] == 4


def test_the_dashboard_queries_every_exported_metric_and_no_other(busy):
    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    queried = {name for query in queries for name in re.findall(r"shoal_\w+", query)}
    exported = {key[0] for key in busy}
    assert queried == {name for name in exported if not name.endswith(("_count", "_sum"))}
