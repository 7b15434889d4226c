"""`shoal router`."""

import asyncio
import json
import shlex

from shoal.transport import join_address
from shoal_cli.lifetime import run_until_signalled
from shoal_router.server import Ready, serve
from shoal_router.settings import RouterSettings

SETTINGS = (RouterSettings,)


def run(settings: RouterSettings) -> int:
    async def route(stop: asyncio.Event) -> int:
        await serve(settings, lambda ready: print(banner(settings.host, ready), flush=True), stop)
        return 0

    return run_until_signalled("router", route)


def banner(host: str, ready: Ready) -> str:
    host = "localhost" if host.strip("[]") in ("127.0.0.1", "0.0.0.0", "::") else host
    grpc_address, url = join_address(host, ready.grpc_port), f"http://{join_address(host, ready.http_port)}"
    prompt = {"prompt": "The capital of France is"} if ready.has_tokenizer else {"token_ids": [1, 2, 3]}
    request = json.dumps(prompt | {"sampling": {"max_new_tokens": 16, "temperature": 0}})
    return (
        f"Shoal is ready: {ready.model_name} on gRPC {grpc_address} and {url}\n\n"
        f"  grpcurl -plaintext -d {shlex.quote(request)} \\\n"
        f"    {shlex.quote(grpc_address)} shoal.v1.InferenceService/Generate\n"
    )
