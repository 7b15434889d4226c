"""The HTTP routes, server-sent events, and failures as OpenAI's error bodies."""

import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler

from shoal.client import ShoalError
from shoal.limits import InvalidRequest
from shoal.v1.inference_pb2 import GenerateResponse
from shoal_router.http.bodies import Body, ChatBody, CompletionBody
from shoal_router.http.replies import ChatReply, CompletionReply, Json, Reply
from shoal_router.router import Router

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20
_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
}
# The last of these keeps nginx from holding events back.
_EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def make_app(router: Router) -> web.Application:
    routes = _Routes(router)
    app = web.Application(middlewares=[_error_bodies], client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/v1/completions", routes.completions)
    app.router.add_post("/v1/chat/completions", routes.chat_completions)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/health", routes.health)
    return app


class _Routes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._started = int(time.time())

    async def health(self, request: web.Request) -> web.Response:
        self._router.check_serving()
        return web.json_response({"status": "ok"})

    async def models(self, request: web.Request) -> web.Response:
        info = self._router.fleet.model.info
        model = {"id": info.name, "object": "model", "created": self._started, "owned_by": "shoal"}
        return web.json_response({"object": "list", "data": [model | {"max_model_len": info.context_length}]})

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, CompletionBody.parse(await request.read()), CompletionReply)

    async def chat_completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, ChatBody.parse(await request.read()), ChatReply)

    async def _generate(
        self, request: web.Request, body: CompletionBody | ChatBody, reply_type: type[Reply]
    ) -> web.StreamResponse:
        asked = body.to_request()
        reply = reply_type(self._router.fleet.model, asked.sampling.logprobs)
        try:
            async with self._router.generate(asked) as responses:
                if body.stream:
                    return await _stream(request, body, reply, responses)
                return web.json_response(reply.whole(await _merge(responses)))
        except InvalidRequest as error:
            raise InvalidRequest(body.spelling(error.field), error.problem) from None


async def _merge(responses: AsyncIterator[GenerateResponse]) -> GenerateResponse:
    whole, texts = GenerateResponse(), []
    async for response in responses:
        whole.MergeFrom(response)
        texts.append(response.text)
    whole.text = "".join(texts)
    return whole


async def _stream(
    request: web.Request, body: Body, reply: Reply, responses: AsyncIterator[GenerateResponse]
) -> web.StreamResponse:
    # The headers wait for the first response, so that a shard's refusal still gets its own status.
    response = await anext(responses)
    events = web.StreamResponse(headers=_EVENT_HEADERS)
    with suppress(ConnectionError):  # The client has left.
        await events.prepare(request)
        try:
            await events.write(_event(reply.chunk(response)))
            async for response in responses:
                await events.write(_event(reply.chunk(response)))
            if body.stream_options and body.stream_options.include_usage:
                await events.write(_event(reply.usage_chunk(response.usage)))
        except ConnectionError:
            raise
        except Exception as error:
            await events.write(_event(_describe(error)[1]))
        await events.write_eof(b"data: [DONE]\n\n")
    return events


def _event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


@web.middleware
async def _error_bodies(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        status, body = _describe(error)
        headers = {"Allow": error.headers["Allow"]} if isinstance(error, web.HTTPMethodNotAllowed) else None
        return web.json_response(body, status=status, headers=headers)


def _describe(error: Exception) -> tuple[int, Json]:
    """The status and the body for a failure."""
    param = None
    match error:
        case InvalidRequest():
            status, message, param = 400, str(error), error.field
        case ShoalError():
            status, message = _HTTP_STATUS.get(error.code, 500), error.message
        case web.HTTPException():
            status, message = error.status, error.text or error.reason
        case web.RequestPayloadError() | ConnectionError():
            status, message = 400, f"body could not be read: {error}"
        case _:
            logger.error("An HTTP request failed", exc_info=error)
            status, message = 500, "The router failed on this request; its log has the cause"
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {
        "error": {"message": message, "type": kind, "param": param, "code": HTTPStatus(status).name.lower()}
    }
