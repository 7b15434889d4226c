"""The flags of `shoal serve`. They are here so that `plan` and `doctor` can take them without importing a server."""

from dataclasses import dataclass
from typing import Annotated

from shoal.logs import LogSettings
from shoal.security import ClusterSecurity
from shoal_router.settings import RouterSettings
from shoal_shard.config.settings import EngineSettings


@dataclass(frozen=True)
class Restarting:
    restart_attempts: Annotated[
        int, "How many times in a row to try restarting a shard that had been serving; 0 exits instead."
    ] = 3

    def __post_init__(self) -> None:
        if self.restart_attempts < 0:
            raise ValueError(f"--restart-attempts must be 0 or more, got {self.restart_attempts}")


@dataclass(frozen=True)
class ShardSecurity(ClusterSecurity):
    """The end of the hop that listens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tls and not self.cluster_tls_cert:
            raise ValueError(
                "A shard needs --cluster-tls-cert and --cluster-tls-key before any other --cluster-tls flag"
            )


SETTINGS = (EngineSettings, RouterSettings, Restarting, ShardSecurity, LogSettings)
FIXED = {"shard": ("127.0.0.1:1",)}  # Replaced once the shards have their ports.
