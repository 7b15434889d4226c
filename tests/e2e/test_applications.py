"""What applications ask for, through the official client and a real server. The model's weights are random, so
whatever form its output has comes from the grammar."""

import json
import re

import jsonschema
import pytest

from tests.router.harness import openai_client
from tests.support.models import reference_logits, save_small_model
from tests.support.servers import Server

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

CHAT = {"model": "small", "messages": [{"role": "user", "content": "Hello"}], "seed": 0, "n": 4, "max_tokens": 600}
ORDER = {
    "type": "object",
    "properties": {
        "item": {"type": "string", "maxLength": 6},
        "count": {"type": "integer", "minimum": 1, "maximum": 99},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
    },
    "required": ["item", "count", "sizes"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["S", "M", None]}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_small_model("llama", tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--max-running-requests", 8) as server:
        yield server


@pytest.fixture(scope="module")
def api(server):
    with openai_client(server.url) as api:
        yield api


def test_sampled_json_is_valid_under_its_schema(api):
    asked = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}
    texts = {choice.message.content for choice in api.chat.completions.create(**CHAT, response_format=asked).choices}
    assert len(texts) == 4
    for text in texts:
        jsonschema.validate(json.loads(text), ORDER)


@pytest.mark.parametrize(
    ("fields", "pattern"), [({"regex": r"[0-9]{3}/é"}, r"[0-9]{3}/é"), ({"guided_choice": ["yes", "no"]}, "yes|no")]
)
def test_a_regex_and_a_choice_hold(api, fields, pattern):
    for choice in api.completions.create(model="small", prompt="a", n=4, seed=0, extra_body=fields).choices:
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"


def test_a_required_call_streams_valid_arguments(api):
    tools = [{"type": "function", "function": {"name": "order", "parameters": ORDER}}]
    with api.chat.completions.stream(**CHAT, tools=tools, tool_choice="required", parallel_tool_calls=False) as stream:
        choices = stream.get_final_completion().choices
    assert [(choice.finish_reason, choice.message.content or None) for choice in choices] == [("tool_calls", None)] * 4
    for choice in choices:
        (call,) = choice.message.tool_calls
        assert call.function.name == "order"
        jsonschema.validate(json.loads(call.function.arguments), ORDER)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echoed_prompts_score_as_in_transformers(api, folder, max_tokens):
    prompts = [list(range(30, 70)), [9, 8, 7], [5]]
    answer = api.completions.create(model="small", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        rows = reference_logits(folder, prompt).log_softmax(-1)[:-1]
        expected = [row[token_id].item() for row, token_id in zip(rows, prompt[1:], strict=True)]
        assert choice.logprobs.token_logprobs[1 : len(prompt)] == pytest.approx(expected, abs=1e-3)
        assert len(choice.logprobs.token_logprobs) == len(prompt) + max_tokens


def test_choices_share_one_prefill(server):
    responses = server.client.generate(token_ids=range(100, 165), n=4, max_new_tokens=1)
    assert sorted(response.usage.cached_tokens for response in responses) == [0, 64, 64, 64]
