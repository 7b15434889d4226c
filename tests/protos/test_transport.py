from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from shoal.transport import CHANNEL_OPTIONS, SERVER_OPTIONS, bind, join_address


def new_server():
    return grpc.server(ThreadPoolExecutor(1), options=SERVER_OPTIONS)


@pytest.fixture
def port():
    server = new_server()
    port = bind(server, "127.0.0.1", 0)
    server.start()
    yield port
    server.stop(None)


@pytest.mark.parametrize(("host", "address"), [("a.b", "a.b:80"), ("::1", "[::1]:80"), ("[::1]", "[::1]:80")])
def test_ipv6_hosts_get_brackets(host, address):
    assert join_address(host, 80) == address


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_second_server_cannot_share_a_port(port, host):
    with pytest.raises(OSError, match=f"port {port} is already in use"):
        bind(new_server(), host, port)


def test_a_proxy_in_the_environment_is_not_used(port, monkeypatch):
    # The "proxy" is the server itself, which does not answer CONNECT.
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("no_grpc_proxy", "none.invalid")
    with grpc.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/no.Such/Method")(b"", timeout=30)
    assert caught.value.code() is grpc.StatusCode.UNIMPLEMENTED
