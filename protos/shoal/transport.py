"""The gRPC settings that routers, shards and clients share, where gRPC's own defaults would hurt."""

import errno
import socket
from collections.abc import Iterable

import grpc

from shoal.security import Tls

# A tokenizer.json alone can be over 30 MiB, and gRPC's default is 4.
MAX_MESSAGE_BYTES = 256 * 2**20

# How a shard that stops on purpose ends its streams. Routers blame no request for such an end.
SHUTTING_DOWN = "The shard is shutting down."

_BOTH_ENDS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A peer that vanishes without closing its socket is noticed, even on a stream that is silent.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)

SERVER_OPTIONS: tuple[tuple[str, int], ...] = (
    *_BOTH_ENDS,
    # By default a second server on a taken port starts, and silently gets half of the connections.
    ("grpc.so_reuseport", 0),
    # By default a client that pings more often than every five minutes is cut off.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
    # By default, calls are cancelled at random once a burst leaves a thousand waiting for their handlers.
    ("grpc.server.max_pending_requests", 2**16),
    ("grpc.server.max_pending_requests_hard_limit", 2**16),
)

CHANNEL_OPTIONS: tuple[tuple[str, int], ...] = (
    *_BOTH_ENDS,
    # By default the wait grows to two minutes, long after a restarted server is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Otherwise a new channel inherits the back-off of any other channel to the same address.
    ("grpc.use_local_subchannel_pool", 1),
    # An http_proxy variable that is meant for downloads must not capture loopback or cluster traffic.
    ("grpc.enable_http_proxy", 0),
)


def open_channel(address: str, tls: Tls | None = None) -> grpc.Channel:
    if tls is None:
        return grpc.insecure_channel(address, CHANNEL_OPTIONS)
    return grpc.secure_channel(address, tls.channel_credentials(), _channel_options(tls, ()))


def open_async_channel(
    address: str, tls: Tls | None = None, overrides: Iterable[tuple[str, int]] = ()
) -> grpc.aio.Channel:
    if tls is None:
        return grpc.aio.insecure_channel(address, _channel_options(tls, overrides))
    return grpc.aio.secure_channel(address, tls.channel_credentials(), _channel_options(tls, overrides))


def _channel_options(tls: Tls | None, overrides: Iterable[tuple[str, int]]) -> list[tuple[str, int | str]]:
    name = {"grpc.ssl_target_name_override": tls.server_name} if tls and tls.server_name else {}
    return [*(dict(CHANNEL_OPTIONS) | dict(overrides)).items(), *name.items()]


def join_address(host: str, port: int) -> str:
    """`host:port`, with an IPv6 host in brackets."""
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def cannot_listen(host: str, port: int, cause: OSError) -> OSError:
    """The error for a listener that could not be opened."""
    problem = cause.strerror or str(cause)
    if cause.errno == errno.EADDRINUSE:
        problem = f"port {port} is already in use; stop what holds it or choose another port"
    return OSError(cause.errno, f"Cannot listen on {join_address(host, port)}: {problem}")


def bind(
    server: grpc.Server | grpc.aio.Server, host: str, port: int, tls: Tls | None = None, *, shared: bool = False
) -> int:
    """Makes `server` listen and returns the port, which the system chooses if `port` is 0. Raises OSError.

    `shared` is for a server that is meant to join others on a port, and has grpc.so_reuseport set.
    """
    try:
        # gRPC gives no cause, and is content with one of a name's addresses, so plain sockets go first.
        for family, _, _, _, address in socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM):
            if not shared:
                _refuse_if_taken(family, address)
        if tls:
            return server.add_secure_port(join_address(host, port), tls.server_credentials())
        return server.add_insecure_port(join_address(host, port))
    except OSError as error:
        raise cannot_listen(host, port, error) from None
    except RuntimeError:
        cause = OSError(errno.EADDRNOTAVAIL, "this machine has no such address, or the port is not allowed")
        raise cannot_listen(host, port, cause) from None


def _refuse_if_taken(family: socket.AddressFamily, address: tuple[object, ...]) -> None:
    try:
        socket.create_server(address, family=family).close()
    except OSError as error:
        # Other failures are gRPC's to judge: "localhost" may name ::1 on a machine without IPv6.
        if error.errno == errno.EADDRINUSE:
            raise
