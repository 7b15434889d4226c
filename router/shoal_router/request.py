"""Turns a public request into one that a shard can run: token ids, and sampling with nothing left out."""

import asyncio
import re
import secrets
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.client import REQUEST_ID_HEADER
from shoal.limits import MAX_LOGIT_BIASES, MAX_STOP_TOKEN_IDS, InvalidRequest, check_range, check_request
from shoal.v1.inference_pb2 import GenerateRequest, Sampling, TokenizeRequest
from shoal.v1.shard_pb2 import ShardRequest, TokenSampling
from shoal_router.model import ServedModel

MAX_REQUEST_BYTES = 32 * 2**20
MAX_MESSAGES = 8192
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARACTERS = 1024
# Tokenizing takes far more memory than the text does, so what cannot possibly fit is refused before it.
MAX_CHARACTERS_PER_TOKEN = 32
ALWAYS_ALLOWED_CHARACTERS = 2**20
# Less text than this is tokenized sooner than a thread could take it over and hand it back.
INLINE_CHARACTERS = 512

_REQUEST_ID = re.compile(r"[!-~]{1,128}")


@dataclass(frozen=True)
class Prepared:
    """A valid request: what the shard gets, and what stays with the router."""

    shard_request: ShardRequest
    stop: tuple[str, ...]
    # The output of a chat is a text of its own, and that of a prompt continues the prompt.
    is_chat: bool


def request_id_from(header: str | None, prefix: str = "") -> str:
    """The id that the client chose, or a new one. It is safe to put in a log line or a header."""
    if header and not _REQUEST_ID.fullmatch(header):
        raise InvalidRequest(REQUEST_ID_HEADER, "must be at most 128 printable ASCII characters, without spaces")
    return header or prefix + uuid.uuid4().hex


async def prepare(request: GenerateRequest, model: ServedModel, request_id: str) -> Prepared:
    """Raises InvalidRequest, naming a field of `request`."""
    given = {"prompt": request.HasField("prompt"), "messages": request.messages, "token_ids": request.token_ids}
    source = _only_one({field: bool(value) for field, value in given.items()})
    _check_count("stop_token_ids", len(request.sampling.stop_token_ids), MAX_STOP_TOKEN_IDS)
    _check_count("logit_bias", len(request.sampling.logit_bias), MAX_LOGIT_BIASES)
    stop = _stop_strings(request.sampling, model)
    prompt_ids: Sequence[int] = request.token_ids
    if source != "token_ids":
        prompt_ids = await _encode(request, model)
    shard_request = ShardRequest(
        request_id=request_id,
        prompt_ids=prompt_ids,
        sampling=_fill_sampling(request.sampling, model, len(prompt_ids)),
    )
    try:
        check_request(shard_request, model.info)
    except InvalidRequest as error:
        raise InvalidRequest(source if error.field == "prompt" else error.field, error.problem) from None
    return Prepared(shard_request, stop, is_chat=source == "messages")


async def tokenize(request: TokenizeRequest, model: ServedModel) -> list[int]:
    _only_one({"prompt": request.HasField("prompt"), "messages": bool(request.messages)})
    return await _encode(request, model)


def _only_one(inputs: dict[str, bool]) -> str:
    given = [field for field, is_given in inputs.items() if is_given]
    if not given:
        raise InvalidRequest("prompt", f"is missing; give one of {', '.join(inputs)}")
    if len(given) > 1:
        raise InvalidRequest(given[1], f"cannot be given together with {given[0]}; give only one")
    return given[0]


def _check_count(field: str, count: int, most: int) -> None:
    if count > most:
        raise InvalidRequest(field, f"has {count} entries, and the limit is {most}")


async def _encode(request: GenerateRequest | TokenizeRequest, model: ServedModel) -> list[int]:
    _check_count("messages", len(request.messages), MAX_MESSAGES)
    if not request.messages and len(request.prompt) < INLINE_CHARACTERS:
        return _encode_now(request, model)
    return await asyncio.to_thread(_encode_now, request, model)


def _encode_now(request: GenerateRequest | TokenizeRequest, model: ServedModel) -> list[int]:
    if not request.messages:
        return model.tokenizer_for("prompt").encode_prompt(_not_too_long("prompt", request.prompt, model))
    tokenizer = model.tokenizer_for("messages")
    if tokenizer.chat_template is None:
        raise InvalidRequest("messages", f"cannot be used: {model.info.name} has no chat template. Send a prompt")
    _not_too_long("messages", "".join(message.content for message in request.messages), model)
    messages = []
    for index, message in enumerate(request.messages):
        if not message.role:
            raise InvalidRequest(f"messages[{index}].role", 'is empty; give one such as "user"')
        name = {"name": message.name} if message.HasField("name") else {}
        messages.append({"role": message.role, "content": message.content, **name})
    return tokenizer.encode_rendered(_not_too_long("messages", tokenizer.chat_template.render(messages), model))


def _not_too_long(field: str, text: str, model: ServedModel) -> str:
    context = model.info.context_length
    limit = max(ALWAYS_ALLOWED_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * context)
    if len(text) > limit:
        raise InvalidRequest(
            field, f"has {len(text)} characters; the limit is {limit} at a context length of {context}"
        )
    return text


def _stop_strings(sampling: Sampling, model: ServedModel) -> tuple[str, ...]:
    _check_count("stop", len(sampling.stop), MAX_STOP_STRINGS)
    stops = tuple(filter(None, sampling.stop))  # Some clients send "" for none.
    if stops:
        model.tokenizer_for("stop")
        if (longest := max(map(len, stops))) > MAX_STOP_STRING_CHARACTERS:
            raise InvalidRequest("stop", f"has {longest} characters, and the limit is {MAX_STOP_STRING_CHARACTERS}")
    return stops


def _fill_sampling(asked: Sampling, model: ServedModel, prompt_tokens: int) -> TokenSampling:
    # At least 1, so that a prompt which fills the context is refused rather than answered with nothing.
    full = Sampling(max_new_tokens=max(1, model.info.context_length - prompt_tokens), seed=secrets.randbits(63))
    full.MergeFrom(model.default_sampling)
    full.MergeFrom(asked)
    check_range("top_k", full.top_k, -1, 2**31 - 1)
    if full.top_logprobs and not (full.logprobs or full.prompt_logprobs):
        raise InvalidRequest("top_logprobs", "needs logprobs to be true")
    return TokenSampling(
        max_new_tokens=full.max_new_tokens,
        min_new_tokens=full.min_new_tokens,
        temperature=full.temperature,
        top_k=max(full.top_k, 0),
        top_p=full.top_p,
        min_p=full.min_p,
        repetition_penalty=full.repetition_penalty,
        presence_penalty=full.presence_penalty,
        frequency_penalty=full.frequency_penalty,
        logit_bias=full.logit_bias,
        seed=full.seed % 2**64,
        stop_token_ids=sorted({*full.stop_token_ids, *(() if full.ignore_eos else model.info.eos_token_ids)}),
        logprobs=full.logprobs,
        prompt_logprobs=full.prompt_logprobs,
        top_logprobs=full.top_logprobs,
    )
