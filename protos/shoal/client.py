"""A typed client for a Shoal router, blocking (`Client`) or for asyncio (`AsyncClient`).

with Client("localhost:50051") as client:
    for response in client.generate("The capital of France is", max_new_tokens=16):
        print(response.text, end="")
"""

import json
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self, TypedDict, Unpack

import grpc

from shoal.security import Tls, bearer
from shoal.transport import open_async_channel, open_channel
from shoal.v1 import inference_pb2 as pb
from shoal.v1.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "localhost:50051"
REQUEST_ID_HEADER = "x-request-id"

# Each has the fields of `shoal.v1.ChatMessage`, as in {"role": ..., "content": ...}.
Messages = Sequence[Mapping[str, Any] | pb.ChatMessage]


class SamplingOptions(TypedDict, total=False):
    """The fields of `shoal.v1.Sampling`. One that is left out, or None, takes the server's default."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    logprobs: bool
    top_logprobs: int
    prompt_logprobs: bool


class ChatOptions(TypedDict, total=False):
    """What shapes a conversation's prompt, besides its messages."""

    tools: Sequence[Mapping[str, Any]]  # Each has a "name", and may have a "description" and "parameters".
    chat_template_kwargs: Mapping[str, Any]


class GenerateOptions(SamplingOptions, ChatOptions, total=False):
    """The other fields of `shoal.v1.GenerateRequest`, with JSON as Python values."""

    batch: Sequence[str | Sequence[int]]
    n: int
    echo: bool
    json_schema: Mapping[str, Any]
    json_object: bool
    regex: str
    choice: Sequence[str]
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, str]  # Or {"name": ...}.
    parallel_tool_calls: bool
    separate_reasoning: bool


class ShoalError(Exception):
    """A call failed, with this gRPC status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class Client:
    """One connection to a router. Threads may share it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None) -> None:
        self._metadata = bearer(api_key)
        self._channel = open_channel(address, tls)
        self._stub = InferenceServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def generate(
        self,
        prompt: str | None = None,
        *,
        messages: Messages | None = None,
        token_ids: Sequence[int] | None = None,
        timeout_s: float | None = None,
        request_id: str | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Yields what is new as it comes. Closing the generator early cancels the request."""
        request = _generate_request(prompt, messages, token_ids, options)
        call = self._stub.Generate(request, timeout=timeout_s, metadata=self._metadata + _named(request_id))
        try:
            with _shoal_errors():
                yield from call
        finally:
            call.cancel()

    def tokenize(
        self,
        prompt: str | None = None,
        *,
        messages: Messages | None = None,
        timeout_s: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        request = pb.TokenizeRequest(prompt=prompt, **_chat_fields(messages, options))
        with _shoal_errors():
            return list(self._stub.Tokenize(request, timeout=timeout_s, metadata=self._metadata).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = False, timeout_s: float | None = None
    ) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)
        with _shoal_errors():
            return self._stub.Detokenize(request, timeout=timeout_s, metadata=self._metadata).text

    def model_info(self, *, timeout_s: float | None = None) -> pb.GetModelInfoResponse:
        with _shoal_errors():
            return self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=timeout_s, metadata=self._metadata)

    def status(self, *, timeout_s: float | None = None) -> pb.GetStatusResponse:
        with _shoal_errors():
            return self._stub.GetStatus(pb.GetStatusRequest(), timeout=timeout_s, metadata=self._metadata)


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None) -> None:
        self._metadata = bearer(api_key)
        self._channel = open_async_channel(address, tls)
        self._stub = InferenceServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def generate(
        self,
        prompt: str | None = None,
        *,
        messages: Messages | None = None,
        token_ids: Sequence[int] | None = None,
        timeout_s: float | None = None,
        request_id: str | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Yields what is new as it comes. Closing the generator, or cancelling its task, cancels the request."""
        request = _generate_request(prompt, messages, token_ids, options)
        call = self._stub.Generate(request, timeout=timeout_s, metadata=self._metadata + _named(request_id))
        try:
            with _shoal_errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def tokenize(
        self,
        prompt: str | None = None,
        *,
        messages: Messages | None = None,
        timeout_s: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        request = pb.TokenizeRequest(prompt=prompt, **_chat_fields(messages, options))
        with _shoal_errors():
            return list((await self._stub.Tokenize(request, timeout=timeout_s, metadata=self._metadata)).token_ids)

    async def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = False, timeout_s: float | None = None
    ) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)
        with _shoal_errors():
            return (await self._stub.Detokenize(request, timeout=timeout_s, metadata=self._metadata)).text

    async def model_info(self, *, timeout_s: float | None = None) -> pb.GetModelInfoResponse:
        with _shoal_errors():
            return await self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=timeout_s, metadata=self._metadata)

    async def status(self, *, timeout_s: float | None = None) -> pb.GetStatusResponse:
        with _shoal_errors():
            return await self._stub.GetStatus(pb.GetStatusRequest(), timeout=timeout_s, metadata=self._metadata)


@contextmanager
def _shoal_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise ShoalError(error.code(), error.details() or "") from None


def _named(request_id: str | None) -> tuple[tuple[str, str], ...]:
    return ((REQUEST_ID_HEADER, request_id),) if request_id else ()


def output_format(kind: str, value: Any) -> pb.OutputFormat:
    """`kind` is a field of `shoal.v1.OutputFormat`, and `value` what `GenerateOptions` has under that name."""
    match kind:
        case "json_schema":
            return pb.OutputFormat(json_schema=value if isinstance(value, str) else json.dumps(value))
        case "regex":
            return pb.OutputFormat(regex=value)
        case "choice":
            return pb.OutputFormat(choice=pb.Choice(options=[value] if isinstance(value, str) else value))
        case _:
            return pb.OutputFormat(json_object=pb.AnyObject() if value else None)


def tool_choice(choice: str | Mapping[str, str]) -> pb.ToolChoice:
    if not isinstance(choice, str):
        return pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, name=choice["name"])
    modes = {"auto": pb.TOOL_MODE_UNSPECIFIED, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}
    if choice not in modes:
        raise ValueError(f'tool_choice must be "auto", "none", "required" or {{"name": ...}}, got {choice!r}')
    return pb.ToolChoice(mode=modes[choice])


def tool(name: str, description: str | None = None, parameters: Mapping[str, Any] | None = None) -> pb.Tool:
    return pb.Tool(name=name, description=description or "", parameters=json.dumps(parameters) if parameters else "")


def batch(prompts: Sequence[str | Sequence[int]]) -> list[pb.Prompt]:
    return [pb.Prompt(text=each) if isinstance(each, str) else pb.Prompt(token_ids=each) for each in prompts]


def _chat_fields(messages: Messages | None, options: ChatOptions) -> dict[str, Any]:
    variables = options.get("chat_template_kwargs")
    return {
        "messages": [turn if isinstance(turn, pb.ChatMessage) else pb.ChatMessage(**turn) for turn in messages or ()],
        "tools": [tool(**each) for each in options.get("tools") or ()],
        "chat_template_kwargs": json.dumps(variables) if variables else "",
    }


def _generate_request(
    prompt: str | None, messages: Messages | None, token_ids: Sequence[int] | None, options: GenerateOptions
) -> pb.GenerateRequest:
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if isinstance(fields.get("stop"), str):  # Protobuf would take it for a list of characters.
        fields["stop"] = [fields["stop"]]
    sampling = {name: fields.pop(name) for name in SamplingOptions.__annotations__ if name in fields}
    kinds = [kind for kind in pb.OutputFormat.DESCRIPTOR.fields_by_name if kind in fields]
    if len(kinds) > 1:
        raise ValueError(f"{kinds[1]} cannot be given together with {kinds[0]}; give only one")
    if kinds:
        fields["format"] = output_format(kinds[0], fields.pop(kinds[0]))
    if "tool_choice" in fields:
        fields["tool_choice"] = tool_choice(fields["tool_choice"])
    fields |= _chat_fields(messages, options) | {"batch": batch(fields.get("batch", ()))}
    return pb.GenerateRequest(prompt=prompt, token_ids=token_ids, sampling=pb.Sampling(**sampling), **fields)
