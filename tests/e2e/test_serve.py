"""What `shoal serve` adds to a supervisor: a router, health on the other nodes, and restarts."""

import os
import re
import signal
import socket
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from shoal.client import ShoalError
from tests.support.ranks import STAND_IN_MODEL, Switches
from tests.support.servers import (
    Command,
    Endpoint,
    Server,
    assert_gone,
    free_port,
    is_healthy,
    listeners,
    node_flags,
    wait_for,
)

pytestmark = pytest.mark.slow

FREE_PORTS = "--port", 0, "--grpc-port", 0


@pytest.fixture
def switches(tmp_path):
    return Switches(tmp_path)


def serve(switches, *flags, model=STAND_IN_MODEL):
    return Command("serve", "--model-path", model, "--device", "cpu", *FREE_PORTS, *flags, env=switches.env)


def http_health(url):
    try:
        with build_opener(ProxyHandler({})).open(f"{url}/health", timeout=30) as response:
            return response.status
    except HTTPError as error:
        return error.code


def answers(server):
    with suppress(ShoalError):
        return server.tokens([5], 3) == [6, 7, 8]
    return False


def router_of(command):
    return wait_for(lambda: [each for each in command.descendants() if "shoal_cli.router" in each.cmdline()])[0]


def test_a_shard_is_restarted_on_every_node_behind_the_same_endpoints(switches):
    address = f"127.0.0.1:{free_port()}"
    switches.on("hold-1-loading")
    with serve(switches, "--dtype", "float32", "--tp", 2, *node_flags(1, address)) as second:
        grpc_address, url = second.expect(r"Node 1 answers health on gRPC (\S+) and (\S+)\n").groups()
        assert (is_healthy(grpc_address), http_health(url)) == (False, 503)
        switches.off("hold-1-loading")
        with Server(STAND_IN_MODEL, "--tp", 2, *node_flags(0, address), env=switches.env) as first:
            wait_for(lambda: is_healthy(grpc_address))
            assert http_health(url) == 200
            assert not [each for each in second.descendants() if "shoal_cli.router" in each.cmdline()]
            before = first.client.status().shards[0]
            shard = Endpoint(before.address)
            launch_id = shard.model().launch_id

            switches.on("hold-1-loading")
            os.kill(before.ranks[1].pid, signal.SIGKILL)
            wait_for(lambda: (http_health(first.url), http_health(url)) == (503, 503))
            wait_for(
                lambda: (
                    second.output.count("Phase: loading") > second.output.partition("ERROR")[0].count("Phase: loading")
                )
            )
            assert "was killed by SIGKILL" in shard.status().failure
            switches.off("hold-1-loading")
            wait_for(lambda: answers(first) and is_healthy(grpc_address))
            assert shard.model().launch_id != launch_id
            assert not shard.status().failure
            assert not {rank.pid for rank in before.ranks} & {rank.pid for rank in shard.status().ranks}

            family = [*first.family(), *second.family()]
            assert {host for host, _ in listeners(family)} == {"127.0.0.1"}
            stream = first.start([5], 50)
            tokens = list(next(stream).token_ids)
            first.process.terminate()
            assert tokens + [token for response in stream for token in response.token_ids] == list(range(6, 56))
            assert [first.exit_status(), second.exit_status()] == [0, 0]
            assert_gone(family)


def test_restarts_that_fail_back_off_and_then_give_up(switches):
    with Server(STAND_IN_MODEL, "--restart-attempts", 2, env=switches.env) as server:
        family = server.family()
        switches.on("raise-0-loading")
        os.kill(server.client.status().shards[0].ranks[0].pid, signal.SIGKILL)
        assert server.exit_status() == 1
        assert re.findall(r"Restarting in (\d+) s", server.output) == ["1", "2"]
        assert server.output.count("raised RuntimeError: told to fail") == 2
        assert server.errors[-1].startswith("Giving up after --restart-attempts 2")
        assert_gone(family)


@pytest.mark.parametrize("victim", ["launcher", "router"])
def test_nothing_outlives_the_launcher_or_its_router(switches, victim):
    switches.on("hold-0-loading")
    with serve(switches, "--max-lag-tokens", 4321) as command:
        command.expect("Phase: loading")
        router, family = router_of(command), command.family()
        assert "4321" not in " ".join(router.cmdline()[1:])
        (router if victim == "router" else command.process).kill()
        assert_gone(family)
        if victim == "router":
            assert (command.exit_status(), command.errors) == (1, ["The router was killed by SIGKILL."])


def test_a_failure_during_start_up_is_one_message_and_no_restart(switches):
    switches.on("raise-0-warm-up")
    with serve(switches) as command:
        assert command.exit_status() == 1
        assert re.fullmatch("Rank 0 .* told to fail, in phase 'warm-up'.", *command.errors)
        assert "router:" not in command.output
        assert "Restarting" not in command.output


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("/no/such/model", (), "'/no/such/model' is not a folder"),
        (STAND_IN_MODEL, ("--tp", 2, *node_flags(0, "127.0.0.1:1"), "--advertise-host", "192.0.2.1"), "192.0.2.1"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_without_a_stack(switches, model, flags, message):
    with serve(switches, *flags, model=model) as command:
        assert command.exit_status() == 1
        assert command.output.count(message) == 1
        assert "Traceback" not in command.output
        assert "router:" not in command.output


@pytest.mark.parametrize(("node", "flag"), [(0, "--port"), (0, "--grpc-port"), (0, "meeting"), (1, "--port")])
def test_a_taken_port_is_named_once(switches, node, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        meeting, flags = (port, ()) if flag == "meeting" else (free_port(), (flag, port))
        with serve(switches, "--tp", 2, *node_flags(node, f"127.0.0.1:{meeting}"), *flags) as command:
            assert command.exit_status() == 1
            assert command.output.count(f"port {port} is already in use") == 1
            assert len(command.errors) <= 1
            assert "Traceback" not in command.output
