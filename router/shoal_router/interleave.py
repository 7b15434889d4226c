"""Makes one stream of the streams of a request's choices."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from shoal.v1.inference_pb2 import GenerateResponse

Responses = AsyncGenerator[GenerateResponse, None]


async def interleave(streams: Sequence[Responses]) -> Responses:
    """The first failure ends them all. No stream is read more than a response ahead, so a slow client pauses each."""
    ready: asyncio.Queue[GenerateResponse | Exception] = asyncio.Queue(1)

    async def read(stream: Responses) -> None:
        try:
            async with aclosing(stream):
                async for response in stream:
                    await ready.put(response)
        except Exception as error:
            await ready.put(error)

    readers = [asyncio.create_task(read(stream)) for stream in streams]
    try:
        unfinished = len(streams)
        while unfinished:
            if isinstance(item := await ready.get(), Exception):
                raise item
            unfinished -= bool(item.finish_reason)
            yield item
    finally:
        for reader in readers:
            reader.cancel()
        await asyncio.wait(readers)
