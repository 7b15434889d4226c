"""`shoal router` as a process, at its limit of open files."""

import http.client
import json
import socket
from contextlib import ExitStack, closing

import psutil
import pytest

from shoal import Client
from tests.router.harness import WAIT_S, tokens_of
from tests.support.servers import Command, wait_for

pytestmark = pytest.mark.slow

LIMIT = 160


@pytest.fixture
def limited(harness):
    """The command, and its ports for gRPC and HTTP."""
    with Command("router", "--shard", harness.shard().address, "--port", 0, "--grpc-port", 0) as command:
        ports = command.expect(r"on gRPC localhost:(\d+) and http://localhost:(\d+)").groups()
        psutil.Process(command.process.pid).rlimit(psutil.RLIMIT_NOFILE, (LIMIT, LIMIT))
        yield command, *map(int, ports)


def ask(port, stack):
    connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port, timeout=WAIT_S)))
    connection.request("POST", "/v1/completions", json.dumps({"prompt": [5], "max_tokens": 1}))
    return connection


def answer(connection):
    response = connection.getresponse()
    return response.status, json.load(response)


def test_http_clients_past_the_limit_are_told_so_and_the_others_are_served(limited):
    command, _, port = limited
    with ExitStack() as stack:
        answers = list(map(answer, [ask(port, stack) for _ in range(2 * LIMIT)]))
    assert {status for status, _ in answers} == {200, 503}
    assert all("limit of 160 open files" in body["error"]["message"] for status, body in answers if status == 503)
    command.expect("limit of 160 open files.*ulimit -n")
    assert command.output.count("open files") < 10

    def is_served():
        with ExitStack() as stack:
            return answer(ask(port, stack))[0] == 200

    wait_for(is_served)


def test_when_grpc_clients_take_every_file_the_log_says_so_and_those_who_wait_are_served(limited):
    command, grpc_port, port = limited
    with ExitStack() as stack:
        with ExitStack() as crowd:
            for _ in range(LIMIT):
                crowd.enter_context(socket.create_connection(("127.0.0.1", grpc_port)))
            command.expect("limit of 160 open files.*ulimit -n")
            waiting = ask(port, stack)
        assert answer(waiting)[0] in (200, 503)
    with Client(f"127.0.0.1:{grpc_port}") as client:
        assert len(tokens_of(client.generate(token_ids=[5], max_new_tokens=3))) == 3
