"""`shoal router` as a process, with several workers."""

import json
import signal
from contextlib import ExitStack
from urllib.request import Request, urlopen

import pytest

from shoal import Client
from tests.router.harness import samples_of, tokens_of
from tests.support.servers import Command, is_alive, wait_for

pytestmark = pytest.mark.slow

KEY = "sesame-key"
READY = r"on gRPC localhost:(\d+) and http://localhost:(\d+)"


def router_for(shard, *flags):
    flags = "--shard", shard.address, "--workers", 2, "--port", 0, "--grpc-port", 0, *flags
    return Command("router", *flags, env={"SHOAL_API_KEY": KEY})


def test_workers_share_their_ports_and_metrics_with_each_other_alone_and_drain(harness):
    shard = harness.shard(script=[30])
    with router_for(shard, "--log-format", "json", "--drain-timeout", 100) as command, ExitStack() as stack:
        grpc_port, port = command.expect(READY).groups()
        assert not any(KEY in " ".join(worker.cmdline()) for worker in command.descendants())
        clients = [stack.enter_context(Client(f"127.0.0.1:{grpc_port}", api_key=KEY)) for _ in range(24)]
        streams = [client.generate(token_ids=[5]) for client in clients]
        assert [next(stream).token_ids for stream in streams] == [[30]] * 24
        scrape = Request(f"http://127.0.0.1:{port}/metrics", headers={"Authorization": f"Bearer {KEY}"})
        for _ in range(8):
            with urlopen(scrape) as page:
                assert samples_of(page.read().decode())["shoal_open_streams",] == 24
        for flag, taken in ("--port", port), ("--grpc-port", grpc_port):
            with router_for(shard, flag, taken) as second:
                second.expect(f"port {taken} is already in use")

        command.process.terminate()
        wait_for(lambda: command.output.count("is draining") == 2)
        shard.script = [30, 31, 2]
        assert [tokens_of(stream) for stream in streams] == [[31, 2]] * 24
        assert command.process.wait(60) == 0
        entries = [json.loads(line) for line in command.output.splitlines() if line.startswith("{")]
        assert {entry["source"] for entry in entries if "request_id" in entry} == {"router 0", "router 1"}
        assert KEY not in command.output and "Traceback" not in command.output


@pytest.mark.parametrize("victim", ["parent", "worker"])
def test_no_process_outlives_another(harness, victim):
    with router_for(harness.shard()) as command:
        command.expect(READY)
        family = command.descendants()
        workers = [each for each in family if "shoal_router.workers" in each.cmdline()]
        assert len(workers) == 2
        (command.process if victim == "parent" else workers[0]).send_signal(signal.SIGKILL)
        wait_for(lambda: not any(map(is_alive, family)), timeout_s=10)
        assert command.process.wait(30) == (-signal.SIGKILL if victim == "parent" else 1)
