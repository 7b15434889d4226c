"""`shoal serve`: a supervisor in this process, and on node 0 a router in a process of its own."""

import asyncio
import dataclasses
import logging
import secrets
from contextlib import closing

from shoal._child import Child, watch
from shoal._lifetime import EXPLAINED
from shoal.logs import LogSettings
from shoal.security import ClusterSecurity
from shoal_cli import serve_settings
from shoal_cli.node_health import answer_health
from shoal_cli.serve_settings import Restarting, ShardSecurity
from shoal_cli.shard import run_supervisor
from shoal_cli.terminal import warn
from shoal_router.settings import RouterSettings
from shoal_shard.config.settings import EngineSettings
from shoal_shard.host.network import internal_host
from shoal_shard.server.supervisor import Supervisor

log = logging.getLogger(__name__)

_ROUTER_CLOSE_S = 3  # for the router's last responses to reach their clients

SETTINGS, FIXED = serve_settings.SETTINGS, serve_settings.FIXED


def run(
    settings: EngineSettings, routing: RouterSettings, restarting: Restarting, cluster: ShardSecurity, logs: LogSettings
) -> int:
    # Whoever the router would turn away must not be able to go straight to its shards.
    if (routing.api_key or routing.tls_client_ca) and not cluster.cluster_token:
        if settings.topology.nnodes > 1:
            flag = "--api-key" if routing.api_key else "--tls-client-ca"
            warn(
                f"shoal serve: {flag} would leave the shards' own ports open to the network. "
                "Give every node the same --cluster-token, as with SHOAL_CLUSTER_TOKEN."
            )
            return 2
        cluster = dataclasses.replace(cluster, cluster_token=secrets.token_urlsafe())

    async def serve(stop: asyncio.Event) -> bool:
        host = internal_host(settings.topology)
        supervisor = Supervisor(settings, cluster, logs, host, 0, restarting.restart_attempts)
        if settings.topology.node_rank == 0:
            routed = dataclasses.replace(routing, shard=supervisor.addresses)
            return await _serve_with_router(supervisor, routed, cluster, logs, stop)
        async with answer_health(routing, lambda: supervisor.serving) as where:
            node = f"Node {settings.topology.node_rank}"
            print(f"{node} answers health on {where}", flush=True)
            return await supervisor.run(lambda: print(f"{node} is ready. Send requests to node 0.", flush=True), stop)

    return run_supervisor(serve, logs)


async def _serve_with_router(
    supervisor: Supervisor, routing: RouterSettings, cluster: ClusterSecurity, logs: LogSettings, stop: asyncio.Event
) -> bool:
    with closing(Child("shoal_cli.router", routing, cluster, logs)) as router:
        stop_shards = asyncio.Event()
        supervising = asyncio.create_task(supervisor.run(lambda: None, stop_shards))
        await watch([router], until=lambda: stop.is_set() or supervising.done())
        if (lost := router.poll()) not in (None, EXPLAINED):
            log.error("The router %s.", router.describe_exit())
        if supervisor.started or supervisor.serving:
            # The router drains first, because it may yet have to send its open requests to a shard again.
            await router.stop(grace_s=_ROUTER_CLOSE_S + (0 if supervising.done() else routing.drain_timeout))
        router.kill()
        stop_shards.set()
        return await supervising and lost is None
