"""shoal.v1.InferenceService: the router's methods, with failures as gRPC statuses."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc

from shoal.client import REQUEST_ID_HEADER, ShoalError
from shoal.limits import InvalidRequest
from shoal.v1 import inference_pb2 as pb
from shoal.v1.inference_pb2_grpc import InferenceServiceServicer
from shoal_router.request import request_id_from
from shoal_router.router import Router

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# The message travels in a trailer, where escaping may triple it, and clients drop trailers of over 8 KiB.
MAX_DETAILS_BYTES = 2400


class InferenceService(InferenceServiceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Writing, unlike yielding, keeps the wait inside the block, so a cancel or a deadline unwinds it at once.
        async with _as_status(context):
            chosen = next((value for key, value in context.invocation_metadata() or () if key == REQUEST_ID_HEADER), "")
            request_id = request_id_from(str(chosen))
            context.set_trailing_metadata(((REQUEST_ID_HEADER, request_id),))
            async with self._router.generate(request, request_id) as responses:
                async for response in responses:
                    await context.write(response)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _as_status(context):
            return await self._router.tokenize(request)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with _as_status(context):
            return await self._router.detokenize(request)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        async with _as_status(context):
            return self._router.model_info()

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        return await self._router.status()


@asynccontextmanager
async def _as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except (InvalidRequest, ShoalError) as error:
        failure = error if isinstance(error, ShoalError) else ShoalError(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        await context.abort(failure.code, failure.message.encode()[:MAX_DETAILS_BYTES].decode(errors="ignore"))
