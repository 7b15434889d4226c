"""What `shoal shard` does when its ranks die or hang, and when it is told to stop."""

import os
import re
import signal
import socket
import time
from collections import Counter
from itertools import product

import grpc
import psutil
import pytest

from shoal.v1.common_pb2 import SHARD_STATE_DRAINING, SHARD_STATE_FAILED, SHARD_STATE_STARTING
from tests.support.engine import request
from tests.support.ranks import STAND_IN_MODEL, Switches
from tests.support.servers import (
    Command,
    ShardCommand,
    assert_gone,
    can_listen,
    is_alive,
    is_healthy,
    listeners,
    wait_for,
)

pytestmark = pytest.mark.slow

KILL, STOP, SEGV = signal.SIGKILL, signal.SIGSTOP, signal.SIGSEGV
LEADER, PEER = 0, 1
REPORT_WITHIN_S = 2
WATCHDOG_S = 3
FAULTS = list(product((LEADER, PEER), (KILL, STOP, SEGV), ("loading", "warm-up", "serving")))
# With real ranks, the other one is in a collective, which the fault breaks or stalls.
REAL_FAULTS = [
    (LEADER, KILL, "loading"),
    (PEER, KILL, "serving"),
    (PEER, STOP, "warm-up"),
    (PEER, SEGV, "serving"),
    (LEADER, STOP, "serving"),
]


@pytest.fixture
def switches(tmp_path):
    return Switches(tmp_path)


def stand_in(switches, *flags):
    return ShardCommand(STAND_IN_MODEL, *flags, env=switches.env)


def phases(shard):
    return {rank.rank: rank.phases[-1].name for rank in shard.status().ranks}


def unavailable(stream):
    """Reads the stream to its end, which must be UNAVAILABLE, and returns the reason."""
    with pytest.raises(grpc.RpcError) as error:
        list(stream)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE
    return error.value.details()


@pytest.mark.parametrize(
    ("kind", "rank", "fault", "phase"),
    [("stand-in", *fault) for fault in FAULTS] + [("real", *fault) for fault in REAL_FAULTS],
)
def test_a_fault_is_named_in_time_and_leaves_nothing(small_model, tmp_path, kind, rank, fault, phase):
    real = kind == "real"
    switches = Switches(tmp_path, stand_in=not real)
    model = small_model("llama", max_position_embeddings=4096) if real else STAND_IN_MODEL
    if phase != "serving":
        switches.on(f"hold-{rank}-{phase}")
    flags = "--tp", 2, "--watchdog-timeout", WATCHDOG_S, "--max-running-requests", 2, "--chunked-prefill-size", 32
    with ShardCommand(model, *flags, env=switches.env) as shard:
        stream = None
        if phase == "serving":
            shard.wait_until_ready()
            stream = shard.shards[0].stream(request([5], 4000))
            next(stream)
        else:
            wait_for(lambda: phases(shard).get(rank) == phase and phases(shard)[1 - rank] in ("warm-up", "serving"))
        pid, family = shard.pid(rank), shard.family()

        os.kill(pid, fault)
        started = time.monotonic()
        shard.expect("ERROR")
        assert time.monotonic() - started < REPORT_WITHIN_S + WATCHDOG_S * (fault == STOP)

        what = r"is stuck: its process has been stopped for \d+ s" if fault == STOP else f"was killed by {fault.name}"
        headline = rf"Rank {rank} \(cpu on {re.escape(socket.gethostname())}, pid {pid}\) {what}, in phase '{phase}'\."
        if stream:
            assert re.fullmatch(headline, unavailable(stream))
        assert shard.exit_status() == 1
        (error,) = shard.errors
        assert re.fullmatch(headline, error)
        assert re.search(r'Python stack:\n(.*\n)*? +File ".*", line \d+,? in run_rank\n', shard.output)
        assert ("--plain-kernels" in shard.output) == (fault == SEGV)
        assert_gone(family)


def test_a_rank_that_hangs_is_named_with_its_stack(switches):
    with stand_in(switches, "--tp", 2, "--watchdog-timeout", WATCHDOG_S) as shard:
        shard.wait_until_ready()
        switches.on("hang-1")
        shard.expect("ERROR", WATCHDOG_S + REPORT_WITHIN_S)
        assert shard.exit_status() == 1
        assert re.fullmatch(r"Rank 1 .* is stuck: no progress for 3 s, in phase 'serving'\.", *shard.errors)
        assert "in pass_time" in shard.output
        assert "--watchdog-timeout" in shard.output


def test_a_start_that_hangs_is_named_although_another_rank_is_ready(switches):
    switches.on("hold-1-loading")
    with stand_in(switches, "--tp", 2, "--startup-timeout", 5) as shard:
        assert shard.exit_status() == 1
        assert re.fullmatch(r"Rank 1 .* is stuck: no progress for 5 s, in phase 'loading'\.", *shard.errors)
        assert "--startup-timeout" in shard.output


def test_an_exception_is_reported_with_its_traceback(switches):
    switches.on("raise-1-warm-up")
    with stand_in(switches, "--tp", 2) as shard:
        assert shard.exit_status() == 1
        assert re.fullmatch(r"Rank 1 .* raised RuntimeError: told to fail, in phase 'warm-up'\.", *shard.errors)
        assert shard.output.count("Traceback") == 1


def test_health_and_status_answer_before_any_rank_has_started(switches):
    switches.on("hold-0-meeting")
    switches.on("hold-1-loading")
    with stand_in(switches, "--tp", 2) as shard:
        assert not is_healthy(shard.address)
        assert shard.status().state == SHARD_STATE_STARTING
        assert unavailable(shard.shards[0].stream(request([5], 1))) == "The shard is starting."

        wait_for(lambda: phases(shard) == {0: "meeting", 1: "loading"})
        wait_for(lambda: shard.status().ranks[1].phases[-1].duration_s > 0.5)
        switches.off("hold-0-meeting")
        switches.off("hold-1-loading")
        shard.wait_until_ready()
        assert is_healthy(shard.address)
        history = {phase.name: phase.duration_s for phase in shard.status().ranks[1].phases}
        assert list(history) == ["starting", "meeting", "loading", "warm-up", "serving"]
        assert history["loading"] > 0.5


@pytest.mark.parametrize("finishes", [True, False])
def test_sigterm_gives_an_open_stream_the_drain_timeout(switches, finishes):
    with stand_in(switches, "--tp", 2, "--drain-timeout", 200 if finishes else 2) as shard:
        shard.wait_until_ready()
        stream = shard.shards[0].stream(request([5], 100))
        assert next(stream) == 6
        switches.on("pause-0")
        family = shard.family()
        shard.process.terminate()
        wait_for(lambda: shard.status().state == SHARD_STATE_DRAINING)
        if finishes:
            assert not is_healthy(shard.address)
            assert unavailable(shard.shards[0].stream(request([5], 1))) == "The shard is shutting down."
            switches.off("pause-0")
            assert list(stream) == list(range(7, 106))
        else:
            assert unavailable(stream) == "The shard is shutting down."
        assert shard.exit_status() == 0
        assert not shard.errors
        assert_gone(family)


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (KILL, -KILL)])
def test_ending_the_launcher_during_start_up_leaves_nothing_even_of_a_stopped_rank(switches, ending, status):
    switches.on("hold-1-loading")
    with stand_in(switches, "--tp", 2) as shard:
        wait_for(lambda: phases(shard).get(1) == "loading")
        family = shard.family()
        ports = listeners(family)
        assert len(ports) == 2  # the endpoint and the ranks' store
        os.kill(shard.pid(1), STOP)
        shard.process.send_signal(ending)
        assert_gone(family)
        assert shard.exit_status() == status
    for address in ports:
        wait_for(lambda address=address: can_listen(address), 10)


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Command("shard", "--model-path", STAND_IN_MODEL, "--grpc-port", port) as shard:
            assert shard.exit_status() == 1
            assert re.fullmatch(rf"shoal shard: Cannot listen on 127.0.0.1:{port}: .* already in use.*\n", shard.output)


def test_replicas_outlive_each_other(switches):
    with stand_in(switches, "--dp", 2) as shard:
        shard.wait_until_ready()
        first, second = shard.shards
        assert first.model().launch_id != second.model().launch_id
        assert not first.model().pod_addresses
        stream = first.stream(request([5], 100))
        next(stream)

        os.kill(second.status().ranks[0].pid, KILL)
        wait_for(lambda: second.status().state == SHARD_STATE_FAILED)
        assert second.status().failure.startswith("Rank 0 of replica 1 ")
        assert list(stream) == list(range(7, 106))
        assert [is_healthy(first.address), is_healthy(second.address)] == [True, False]

        family = list(filter(is_alive, shard.family()))
        os.kill(first.status().ranks[0].pid, KILL)
        assert shard.exit_status() == 1
        assert_gone(family)


def test_replicas_that_cannot_start_say_why_once(switches):
    switches.on("raise-0-loading")
    with stand_in(switches, "--dp", 3) as shard:
        assert shard.exit_status() == 1
        assert re.fullmatch(r"Rank 0 of replica \d .* told to fail, in phase 'loading'\.", *shard.errors)


@pytest.mark.parametrize(
    ("chosen", "spins"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)]
)
def test_a_ranks_threads_spin_briefly_unless_the_user_has_chosen(switches, monkeypatch, chosen, spins):
    for name in "GOMP_SPINCOUNT", "OMP_WAIT_POLICY":
        monkeypatch.delenv(name, raising=False)
    with ShardCommand(STAND_IN_MODEL, env=switches.env | chosen) as shard:
        shard.wait_until_ready()
        assert psutil.Process(shard.status().ranks[0].pid).environ().get("GOMP_SPINCOUNT") == spins


def test_replicas_divide_the_cores_between_them(switches, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    with stand_in(switches, "--dp", 2) as shard:
        shard.wait_until_ready()
        threads = int(psutil.Process(shard.status().ranks[0].pid).environ()["OMP_NUM_THREADS"])
        assert threads <= max(len(os.sched_getaffinity(0)) // 2, 1)


@pytest.mark.skipif(psutil.cpu_count(logical=False) < 2 or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_only_the_threads_that_compute_are_kept_to_their_places(small_model):
    flags = "--device", "cpu", "--context-length", 64, "--max-running-requests", 2
    with ShardCommand(small_model("llama"), *flags, env={"OMP_NUM_THREADS": "2"}) as command:
        command.wait_until_ready()
        rank = psutil.Process(command.shards[0].status().ranks[0].pid)
        if "OMP_PLACES" not in rank.environ():
            pytest.skip("the usable CPUs are one core's")
        allowed = Counter(frozenset(os.sched_getaffinity(thread.id)) for thread in rank.threads())
        del allowed[frozenset(os.sched_getaffinity(0))]
        first, second = allowed
        assert first.isdisjoint(second) and allowed.total() == 2
