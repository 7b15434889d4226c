"""Which of this machine's addresses the internal listeners use."""

import socket

import psutil

from shoal_shard.errors import LaunchError
from shoal_shard.settings import EngineSettings


def internal_host(settings: EngineSettings) -> str:
    """Loopback on one node. Otherwise the address that reaches node 0, unless one was given."""
    if settings.nnodes == 1:
        return "127.0.0.1"
    host, port = settings.meeting_point()
    target = settings.advertise_host or host
    try:
        family, kind, _, _, address = socket.getaddrinfo(target, port, type=socket.SOCK_DGRAM)[0]
        if settings.advertise_host:
            return str(address[0])
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # On a datagram socket this only looks up the route.
            return str(probe.getsockname()[0])
    except OSError as error:
        flag = "--advertise-host" if settings.advertise_host else "--dist-init-addr"
        raise LaunchError(f"Cannot reach {target!r}, the host in {flag}: {error.strerror}.") from None


def interface_of(host: str) -> str:
    addresses = {
        address.address.partition("%")[0]: name
        for name, listed in psutil.net_if_addrs().items()
        for address in listed
        if address.family in (socket.AF_INET, socket.AF_INET6)
    }
    if name := addresses.get("127.0.0.1" if host.startswith("127.") else host):
        return name
    raise LaunchError(
        f"{host} is not an address of this machine. Give --advertise-host one of: {', '.join(addresses)}."
    )


def listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024)
