"""Turns a public request into one that a shard can run: token ids, and sampling with nothing left out."""

import asyncio
import secrets
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.limits import InvalidRequest, check_range, check_request
from shoal.v1.inference_pb2 import GenerateRequest, Sampling, TokenizeRequest
from shoal.v1.shard_pb2 import ShardRequest, TokenSampling
from shoal_router.model import ServedModel

MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARACTERS = 1024
# Tokenizing takes far more memory than the text does, so what cannot possibly fit is refused before it.
MAX_CHARACTERS_PER_TOKEN = 32
ALWAYS_ALLOWED_CHARACTERS = 2**20


@dataclass(frozen=True)
class Prepared:
    """A valid request: what the shard gets, and what stays with the router."""

    shard_request: ShardRequest
    stop: tuple[str, ...]
    # The output of a chat is a text of its own, and that of a prompt continues the prompt.
    is_chat: bool


async def prepare(request: GenerateRequest, model: ServedModel) -> Prepared:
    """Raises InvalidRequest, naming a field of `request`."""
    given = {"prompt": request.HasField("prompt"), "messages": request.messages, "token_ids": request.token_ids}
    source = _only_one({field: bool(value) for field, value in given.items()})
    stop = _stop_strings(request.sampling, model)
    prompt_ids: Sequence[int] = request.token_ids
    if source != "token_ids":
        prompt_ids = await asyncio.to_thread(_encode, request, model)
    shard_request = ShardRequest(
        request_id=uuid.uuid4().hex,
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
    return await asyncio.to_thread(_encode, request, model)


def _only_one(inputs: dict[str, bool]) -> str:
    given = [field for field, is_given in inputs.items() if is_given]
    if not given:
        raise InvalidRequest("prompt", f"is missing; give one of {', '.join(inputs)}")
    if len(given) > 1:
        raise InvalidRequest(given[1], f"cannot be given together with {given[0]}; give only one")
    return given[0]


def _encode(request: GenerateRequest | TokenizeRequest, model: ServedModel) -> list[int]:
    if not request.messages:
        return model.tokenizer_for("prompt").encode_prompt(_not_too_long("prompt", request.prompt, model))
    tokenizer = model.tokenizer_for("messages")
    if tokenizer.chat_template is None:
        raise InvalidRequest("messages", f"cannot be used: {model.info.name} has no chat template. Send a prompt")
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
    if len(sampling.stop) > MAX_STOP_STRINGS:
        raise InvalidRequest("stop", f"has {len(sampling.stop)} entries, and the limit is {MAX_STOP_STRINGS}")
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
