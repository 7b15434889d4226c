"""The cluster token, TLS and the log settings, on `shoal serve` and `shoal shard`."""

import json
import os
import re
import signal
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from shoal.client import Client
from shoal.security import Tls, bearer
from shoal.transport import open_channel
from shoal.v1.shard_pb2 import GetShardStatusRequest
from shoal.v1.shard_pb2_grpc import ShardServiceStub
from tests.support.certificates import make_tls
from tests.support.engine import request
from tests.support.namespaces import two_namespaces
from tests.support.ranks import STAND_IN_MODEL, Switches
from tests.support.servers import (
    PATIENCE_S,
    Command,
    Endpoint,
    Server,
    ShardCommand,
    free_port,
    is_healthy,
    node_flags,
    wait_for,
)

pytestmark = pytest.mark.slow

KEY, TOKEN = "key-for-clients", "token-for-shards"
SECRETS = {"SHOAL_API_KEY": KEY, "SHOAL_CLUSTER_TOKEN": TOKEN}


@pytest.fixture
def switches(tmp_path):
    return Switches(tmp_path)


def code_of(call):
    with pytest.raises(grpc.RpcError) as error:
        call()
    return error.value.code()


def shard_status(address, tls, token):
    with open_channel(address, tls) as channel:
        return ShardServiceStub(channel).GetStatus(GetShardStatusRequest(), timeout=30, metadata=bearer(token))


def tokens(stream):
    return [token for response in stream for token in response.token_ids]


def test_a_key_closes_the_only_shard_too_and_a_stream_survives_its_rank(small_model):
    model = small_model("llama", max_position_embeddings=4096)
    flags = "--log-format", "json", "--max-running-requests", 2, "--chunked-prefill-size", 256
    sampling = {
        "temperature": 1,
        "seed": 7,
        "repetition_penalty": 1.2,
        "regex": "([a-z]{3}[0-9]){500}",
        "max_new_tokens": 600,
    }
    with Server(model, *flags, env={"SHOAL_API_KEY": KEY}) as server, Client(server.address, api_key=KEY) as client:
        (before,) = client.status().shards
        shard = Endpoint(before.address)
        assert is_healthy(shard.address)
        for call in shard.status, shard.model, lambda: shard_status(shard.address, None, KEY):
            assert code_of(call) == grpc.StatusCode.UNAUTHENTICATED
        assert code_of(lambda: next(shard.stub.Generate(iter(())))) == grpc.StatusCode.UNAUTHENTICATED

        expected = tokens(client.generate(token_ids=[5, 6], timeout_s=PATIENCE_S, **sampling))
        stream = client.generate(token_ids=[5, 6], timeout_s=PATIENCE_S, request_id="survivor", **sampling)
        first = list(next(stream).token_ids)
        os.kill(before.ranks[0].pid, signal.SIGKILL)
        assert first + tokens(stream) == expected

        server.process.terminate()
        assert server.exit_status() == 0
        banner = re.compile(r"Shoal is ready: .*\n\n.*\n.*\n\n")
        records = [json.loads(line) for line in banner.sub("", server.output).splitlines()]
        assert {record["source"] for record in records} == {"supervisor", "rank 0", "router"}
        about = [record for record in records if record.get("request_id") == "survivor"]
        assert [record["source"] for record in about] == ["supervisor", "router", "supervisor", "router"]
        assert about[0]["output_tokens"] == 0 < about[2]["output_tokens"] < 600
        assert KEY not in server.output


def test_two_nodes_keep_to_the_token_and_to_tls_on_both_hops(switches, tmp_path):
    (tmp_path / "public").mkdir()
    public, private = make_tls(tmp_path / "public"), make_tls(tmp_path, names="DNS:shards")
    meeting = f"127.0.0.1:{free_port()}"
    flags = [
        *("--model-path", STAND_IN_MODEL, "--device", "cpu", "--tp", 2, "--port", 0, "--grpc-port", 0),
        *("--workers", 2, "--log-level", "warning", "--tls-cert", public.cert, "--tls-key", public.key),
        *("--cluster-tls-cert", private.cert, "--cluster-tls-key", private.key, "--cluster-tls-ca", private.ca),
        *("--cluster-tls-name", "shards"),
    ]

    def node(rank, **env):
        return Command("serve", *flags, *node_flags(rank, meeting), env=switches.env | SECRETS | env)

    trust = Tls(ca=public.ca)
    with node(0) as first:
        with node(1, SHOAL_CLUSTER_TOKEN="another") as stranger:
            assert stranger.exit_status() == 1
            assert re.fullmatch("Node 0 at .* refused this node. .* the same --cluster-token.", *stranger.errors)
        with node(1) as second, Client(first.expect(r"on gRPC (\S+)")[1], api_key=KEY, tls=trust) as client:
            assert tokens(client.generate(token_ids=[5], max_new_tokens=3)) == [6, 7, 8]
            family = [*first.family(), *second.family()]
            assert sum("shoal_router.workers" in process.cmdline() for process in family) == 2

            (status,) = client.status().shards
            router = Tls(private.cert, private.key, private.ca, "shards")
            assert shard_status(status.address, router, TOKEN).ranks
            assert code_of(lambda: shard_status(status.address, router, KEY)) == grpc.StatusCode.UNAUTHENTICATED
            for tls in None, Tls(ca=private.ca, server_name="shards"):
                assert code_of(lambda tls=tls: shard_status(status.address, tls, TOKEN)) == grpc.StatusCode.UNAVAILABLE

            address, url = second.expect(r"answers health on gRPC (\S+) and (https:\S+)\n").groups()
            second.expect("is ready")
            with build_opener(ProxyHandler({}), HTTPSHandler(context=trust.client_context())).open(
                f"{url}/health"
            ) as answer:
                assert answer.status == 200
            with open_channel(address, trust) as channel:
                check = HealthStub(channel).Check
                wait_for(lambda: check(HealthCheckRequest(), timeout=30).status == HealthCheckResponse.SERVING)

            shown = " ".join([first.output, second.output, str(status), *(str(each.cmdline()) for each in family)])
            pod_secret = psutil.Process(status.ranks[1].pid).environ()["SHOAL_LAUNCH_SECRET"]
            assert not [secret for secret in (KEY, TOKEN, pod_secret) if secret in shown]
            assert " INFO " not in shown


def test_a_shard_logs_a_requests_id_as_one_record(switches):
    with ShardCommand(STAND_IN_MODEL, env=switches.env) as shard:
        shard.wait_until_ready()
        named = request([5], 1)
        named.request_id = "one\n12:00:00 ERROR   supervisor: two"
        assert list(shard.shards[0].stream(named)) == [6]
        shard.expect(r"supervisor: Request one\n  12:00:00 .* with 1 prompt tokens")
        assert not shard.errors
        assert "without --cluster-token" not in shard.output


@pytest.mark.parametrize("token", ["", TOKEN])
def test_a_shard_on_the_network_warns_unless_it_has_a_token(switches, token):
    env = switches.env | ({"SHOAL_CLUSTER_TOKEN": token} if token else {})
    limited = "sh", "-c", 'ulimit -S -n 256 && exec "$@"', "sh"
    with (
        two_namespaces() as (host, _),
        ShardCommand(STAND_IN_MODEL, "--host", host.address, env=env, prefix=(*host.prefix, *limited)) as shard,
    ):
        assert (f"Listening on {host.address} without --cluster-token" in shard.output) == (not token)
        soft, hard = psutil.Process(shard.process.pid).rlimit(psutil.RLIMIT_NOFILE)
        assert soft == hard > 256


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("serve", "--api-key", KEY, "--tp", 2, *node_flags(0, "127.0.0.1:1")), 2, "the same --cluster-token"),
        (("shard", "--cluster-tls-name", "shards"), 2, "A shard needs --cluster-tls-cert"),
        # The stand-in rank would serve, so it is the supervisor that refuses.
        (
            ("shard", "--quantization", "awq", "--tp", 2, *node_flags(0, "127.0.0.1:1")),
            1,
            "--quantization awq contradicts the checkpoint",
        ),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(switches, arguments, status, message):
    with Command(*arguments, "--model-path", STAND_IN_MODEL, "--grpc-port", 0, env=switches.env) as command:
        assert command.exit_status() == status
        assert message in command.output
        assert "Traceback" not in command.output
        assert KEY not in command.output
