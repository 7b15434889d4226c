"""Runs a router: its two listeners, its links to the shards, and its shutdown."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shoal.security import ClusterSecurity, interceptors
from shoal.transport import SERVER_OPTIONS, bind
from shoal_router.fleet import Fleet
from shoal_router.grpc_service import SERVICE_NAME, InferenceService
from shoal_router.http.app import make_app
from shoal_router.http.listener import listen_http
from shoal_router.request import MAX_REQUEST_BYTES
from shoal_router.router import Router
from shoal_router.settings import RouterSettings
from shoal_router.tally import Tally

logger = logging.getLogger(__name__)

# After the drain, how long last responses get to reach their clients.
CLOSE_TIMEOUT_S = 1.0


@dataclass(frozen=True)
class Ready:
    model_name: str
    http_port: int
    grpc_port: int
    has_tokenizer: bool


async def serve(
    settings: RouterSettings,
    on_ready: Callable[[Ready], None],
    stop: asyncio.Event,
    cluster: ClusterSecurity,
    tally: Tally,
) -> None:
    """Serves until `stop` is set, then drains. `on_ready` is called once, when the first shard is usable.

    Both ports are open before any shard is, and OSError names the one that cannot be opened.
    """
    fleet = Fleet(settings, cluster)
    router = Router(fleet, settings, tally)
    health_service = health.aio.HealthServicer()

    async def report_health() -> None:
        status = health_pb2.HealthCheckResponse
        for service in "", SERVICE_NAME:
            await health_service.set(service, status.SERVING if fleet.serving else status.NOT_SERVING)

    async def follow_fleet(http_port: int, grpc_port: int) -> None:
        announced = False
        while await fleet.changed.wait():
            fleet.changed.clear()
            await report_health()
            if fleet.serving and not announced:
                announced = True
                on_ready(Ready(fleet.model.info.name, http_port, grpc_port, fleet.model.tokenizer is not None))

    await report_health()
    async with AsyncExitStack() as listeners:
        listeners.push_async_callback(router.offload.close)
        app = make_app(router, settings.api_key)
        http_port = await listen_http(app, settings, listeners, CLOSE_TIMEOUT_S, shared=settings.workers > 1)
        grpc_port = await _listen_grpc(router, health_service, settings, listeners)
        async with asyncio.TaskGroup() as group:
            tasks = group.create_task(fleet.run()), group.create_task(follow_fleet(http_port, grpc_port))
            await stop.wait()
            logger.info("The router is draining: open streams have %g s to finish", settings.drain_timeout)
            await health_service.enter_graceful_shutdown()
            await router.drain(settings.drain_timeout)
            for task in tasks:
                task.cancel()


async def _listen_grpc(
    router: Router,
    health_service: health_pb2_grpc.HealthServicer,
    settings: RouterSettings,
    listeners: AsyncExitStack,
) -> int:
    shared = settings.workers > 1
    options = dict(SERVER_OPTIONS) | {"grpc.so_reuseport": shared, "grpc.max_receive_message_length": MAX_REQUEST_BYTES}
    server = grpc.aio.server(options=list(options.items()), interceptors=interceptors(settings.api_key, "API key"))
    InferenceService(router).add_to(server)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection((SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    port = bind(server, settings.host, settings.grpc_port, settings.tls, shared=shared)
    await server.start()
    listeners.push_async_callback(server.stop, CLOSE_TIMEOUT_S)
    return port
