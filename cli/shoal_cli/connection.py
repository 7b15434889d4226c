"""The flag that names a running server, and what to say when that server does not answer."""

from typing import Annotated

import grpc

from shoal.client import ShoalError

Server = Annotated[str, "HOST:PORT of the server's gRPC port"]

# For calls that a live server answers at once.
ANSWER_TIMEOUT_S = 10.0


def check_server(server: str) -> None:
    if "/" in server or not server.rpartition(":")[2].isdecimal():
        raise ValueError(f"--server must be the HOST:PORT of a gRPC port, such as localhost:50051, got {server!r}")


def explain(server: str, error: ShoalError) -> str:
    if error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return (
            f"Nothing is serving at {server} ({error.message}).\n"
            "Start `shoal serve --model-path MODEL` and wait for its ready line, or give --server another gRPC port."
        )
    if error.code == grpc.StatusCode.UNIMPLEMENTED:
        return f"{server} is not a Shoal router. Give --server the --grpc-port of `shoal serve` or `shoal router`."
    return f"{server} answered {error}"
