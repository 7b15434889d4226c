"""What an operator can set on a router."""

from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class RouterSettings:
    shard: Annotated[tuple[str, ...], "A shard's address, as HOST:PORT; give it once for each shard"]
    host: Annotated[str, "The address that HTTP and gRPC listen on; 0.0.0.0 opens them to the network"] = "127.0.0.1"
    port: Annotated[int, "The HTTP port; 0 picks a free one"] = 30000
    grpc_port: Annotated[int, "The gRPC port; 0 picks a free one"] = 50051
    max_lag_tokens: Annotated[int, "How far a client may fall behind before its request is paused on the shard"] = 1024
    drain_timeout: Annotated[float, "How long open streams get to finish once the router is told to stop"] = 10.0

    def __post_init__(self) -> None:
        if not self.shard:
            raise ValueError("--shard is needed at least once, as in --shard 127.0.0.1:50061")
        for address in self.shard:
            host, _, port = address.rpartition(":")
            if not host or "/" in host or not port.isdecimal() or not 0 < int(port) <= 65535:
                raise ValueError(f"--shard must be HOST:PORT, as in 127.0.0.1:50061, got {address!r}")
        if not self.host:
            raise ValueError("--host is empty; give 127.0.0.1 for this machine alone or 0.0.0.0 for the network")
        for flag, number in ("--port", self.port), ("--grpc-port", self.grpc_port):
            if not 0 <= number <= 65535:
                raise ValueError(f"{flag} must be between 0 and 65535, got {number}")
        if self.port == self.grpc_port != 0:
            raise ValueError(f"--port and --grpc-port must differ, and both are {self.port}")
        if self.max_lag_tokens < 1:
            raise ValueError(f"--max-lag-tokens must be at least 1, got {self.max_lag_tokens}")
        if not self.drain_timeout >= 0:
            raise ValueError(f"--drain-timeout must be 0 or more, got {self.drain_timeout}")
