import pytest

from benchmarks import paired
from benchmarks.servers import PartFailed
from shoal_cli.bench.workloads import Shape, Workload
from tests.support.servers import free_port

WORKLOAD = Workload("two", [Shape(32, 4)] * 2)


def test_the_servers_take_turns_at_the_same_prompts_and_never_see_one_twice(monkeypatch):
    calls = []

    async def rate(url, _, requests):
        calls.append((url, [tuple(each.prompt) for each in requests]))
        return len(calls)

    monkeypatch.setattr(paired, "_rate", rate)
    assert paired.take_turns(["a", "b"], WORKLOAD, repeats=3) == [[3, 6, 7], [4, 5, 8]]  # after a warm-up for each
    ours, theirs = ([prompt for url, prompts in calls if url == each for prompt in prompts] for each in "ab")
    assert ours == theirs
    assert len(set(ours)) == 8


def test_failed_requests_give_no_rate():
    with pytest.raises(PartFailed, match="failed requests"):
        paired.take_turns([f"http://127.0.0.1:{free_port()}"], WORKLOAD, repeats=1)
