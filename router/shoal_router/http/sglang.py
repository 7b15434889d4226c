"""SGLang's own /generate: its body, and its reply."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from shoal.v1.common_pb2 import FINISH_REASON_LENGTH
from shoal.v1.inference_pb2 import GenerateRequest, GenerateResponse, TokenLogprob
from shoal_router.chat import Json
from shoal_router.http.bodies import Array, Body, Count, Int32, Options, Seed, prompt_fields, refuse_misplaced
from shoal_router.http.replies import Reply, finite
from shoal_router.model import ServedModel
from shoal_router.request import only_one

SGLANG_MAX_NEW_TOKENS = 128


class SamplingParams(Options):
    synonyms = Options.synonyms | {"max_new_tokens": ("max_new_tokens",), "seed": ("sampling_seed", "seed")}

    max_new_tokens: Count | None = SGLANG_MAX_NEW_TOKENS  # To SGLang, a null here is the rest of the context.
    sampling_seed: Seed | None = None


class GenerateBody(Body):
    text: str | Array[str] | None = None
    input_ids: Array[Int32] | Array[Array[Int32]] | None = None
    sampling_params: SamplingParams | None = None
    return_logprob: bool | None = None
    logprob_start_len: Annotated[Count, Field(ge=-1)] | None = None
    top_logprobs_num: Count | None = None
    return_text_in_logprobs: bool | None = None

    @property
    def first_scored(self) -> int | None:
        """Where in the prompt the scores that are asked for begin."""
        return self.logprob_start_len if self.return_logprob and self.logprob_start_len != -1 else None

    def spelling(self, field: str) -> str:
        source = "text" if self.input_ids is None else "input_ids"
        if field.startswith("batch["):
            return field.replace("batch", source)
        names = dict.fromkeys(("prompt", "token_ids", "batch"), source) | {"top_logprobs": "top_logprobs_num"}
        options = self.sampling_params
        if options and field in options.synonyms and options.name_of(field) in options.model_fields_set:
            return options.name_of(field)
        return names.get(field, field)

    def to_request(self) -> GenerateRequest:
        options = self.sampling_params or SamplingParams()
        options.refuse_unsupported("sampling_params.")
        refuse_misplaced(self.model_extra, "", options, "in sampling_params")
        sampling = options.sampling(
            logprobs=self.return_logprob,
            prompt_logprobs=self.first_scored is not None,
            top_logprobs=self.top_logprobs_num if self.return_logprob else 0,
        )
        source = only_one({"text": self.text is not None, "input_ids": self.input_ids is not None})
        # The echo tells the prompt's length, which every event states.
        return GenerateRequest(
            **prompt_fields(source, getattr(self, source)),
            sampling=sampling,
            n=options.n,
            format=options.output_format(),
            echo=True,
            cache_salt=self.salt,
        )


class GenerateReply(Reply):
    """Each event holds all of its choice's output so far, as SGLang's do."""

    def __init__(self, model: ServedModel, request_id: str, asked: GenerateRequest, body: GenerateBody) -> None:
        super().__init__(model, request_id, asked)
        self._body = body
        self._is_list = bool(asked.batch) or asked.n > 1
        self._so_far: defaultdict[int, GenerateResponse] = defaultdict(GenerateResponse)

    def whole(self, choices: Sequence[GenerateResponse]) -> Json | list[Json]:
        return list(map(self._result, choices)) if self._is_list else self._result(choices[0])

    def chunks(self, response: GenerateResponse) -> list[Json]:
        so_far = self._so_far[response.index]
        text = so_far.text + response.text
        so_far.MergeFrom(response)
        so_far.text = text
        return [self._result(so_far) | ({"index": response.index} if self._is_list else {})]

    def _result(self, output: GenerateResponse) -> Json:
        meta: Json = {
            "id": self._request_id,
            "finish_reason": _finish_reason(output),
            "prompt_tokens": len(output.prompt_token_ids),
            "completion_tokens": len(output.token_ids),
            "cached_tokens": output.usage.cached_tokens,
        }
        if self._asked.sampling.logprobs:
            start = self._body.first_scored
            start = len(output.prompt_token_ids) - 1 if start is None else start
            # The first token of the range is listed without a score.
            first = [[None, id_, self._text(id_)] for id_ in output.prompt_token_ids[start : start + 1]]
            scored = output.prompt_logprobs[start:]
            meta["input_token_logprobs"] = [*first, *map(self._triple, scored)]
            meta["output_token_logprobs"] = list(map(self._triple, output.logprobs))
            if self._asked.sampling.top_logprobs:
                meta["input_top_logprobs"] = [*(None for _ in first), *map(self._top, scored)]
                meta["output_top_logprobs"] = list(map(self._top, output.logprobs))
        return {"text": output.text, "output_ids": output.token_ids[:], "meta_info": meta}

    def _top(self, scored: TokenLogprob) -> list[list[object]]:
        return list(map(self._triple, scored.top))

    def _triple(self, scored: TokenLogprob) -> list[object]:
        return [finite(scored.logprob), scored.token_id, self._text(scored.token_id)]

    def _text(self, token_id: int) -> str | None:
        return self._token(token_id) if self._body.return_text_in_logprobs else None


def _finish_reason(output: GenerateResponse) -> Json | None:
    if output.finish_reason == FINISH_REASON_LENGTH:
        return {"type": "length", "length": len(output.token_ids)}
    return {"type": "stop", "matched": output.stop_string or output.token_ids[-1]} if output.finish_reason else None
