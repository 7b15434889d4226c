import pytest

from shoal_cli.bench.report import inter_token_s, measure, summarize
from shoal_cli.bench.targets import Trace, apportion
from shoal_cli.bench.workloads import fixed


def trace(sent_s, arrivals, **fields):
    times_s, tokens = list(arrivals), list(arrivals.values())
    return Trace(sent_s, times_s[-1], times_s, tokens, input_tokens=100, output_tokens=sum(tokens), **fields)


def test_a_message_of_several_tokens_shares_its_wait_among_them():
    assert inter_token_s(trace(0, {1.0: 2, 1.5: 1, 2.5: 4})) == [0.5, 0.25, 0.25, 0.25, 0.25]


def test_inter_token_percentiles_weigh_tokens_and_not_messages():
    # Three messages of one token at 1 s each, then one of 100 tokens at 10 ms each.
    run = measure(fixed("single"), [trace(0, {1: 1, 2: 1, 3: 1, 4: 1, 5: 100})], client_cpu_s=1)
    assert run.inter_token_ms == pytest.approx({"p50": 10, "p90": 10, "p99": 1000})


def test_the_rate_spans_the_run_and_leaves_out_failed_requests():
    traces = [trace(10, {11: 1, 12: 9}), trace(11, {14: 10}), trace(10, {10.1: 5, 15: 5}, error="lost")]
    run = measure(fixed("mixed"), traces, client_cpu_s=1)
    assert (run.tokens_per_s, run.errors, run.client_busy) == (20 / 5, {"lost": 1}, 1 / 5)
    assert run.ttft_ms == pytest.approx({"p50": 2000, "p90": 2800, "p99": 2980})


def test_prefill_is_measured_in_input_tokens_and_has_no_inter_token_time():
    run = measure(fixed("prefill"), [trace(0, {2: 1}), trace(0, {4: 1})], client_cpu_s=0)
    assert (run.tokens_per_s, run.inter_token_ms) == (200 / 4, {})


def test_the_result_is_the_median_run_with_the_failures_of_all():
    workload = fixed("single")
    passes = [trace(0, {1: 8}), trace(0, {1: 8}, error="lost")], [trace(0, {8: 8})], [trace(0, {2: 8})]
    result = summarize(workload, [measure(workload, traces, 0) for traces in passes])
    assert (result.tokens_per_s, result.ttft_ms["p50"], result.failed_requests) == (4, 2000, 1)


@pytest.mark.parametrize(
    ("tokens", "text_lengths", "expected"),
    [
        (3, [1, 12, 4], [1, 1, 1]),
        (12, [16, 16, 16], [4, 4, 4]),
        (22, [4, 80, 4], [2, 18, 2]),
        (1, [2, 2, 2], [0, 1, 0]),
    ],
)
def test_the_tokens_in_usage_are_apportioned_to_chunks(tokens, text_lengths, expected):
    assert apportion(tokens, text_lengths) == expected
