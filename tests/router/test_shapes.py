"""Replies as OpenAI's own types describe them, and the logprobs and offsets of completions."""

import json
from contextlib import closing

import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import normalizers, pre_tokenizers, processors

from tests.router import checkpoints
from tests.router.dialects import HELLO, TEMPLATE, TOOLS, two_calls
from tests.router.harness import Harness

pytestmark = pytest.mark.slow

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
THOUGHT = "<think>Hello world</think>"


def events(router, path, body):
    with closing(router.send(path, body | {"stream": True})) as connection:
        *sent, done = connection.getresponse().read().decode().removeprefix("data: ").split("\n\ndata: ")
    assert done == "[DONE]\n\n"
    return list(map(json.loads, sent))


def strictly(kind, value):
    """Nothing is coerced, and the one field that OpenAI does not have is the reasoning."""
    for choice in value.get("choices", ()):
        choice.get("message", choice.get("delta", {})).pop("reasoning_content", None)
    return kind.model_validate(value, strict=True, extra="forbid")


@pytest.fixture(scope="module")
def agent(loop):
    """A router whose model reasons and calls tools, and a function that sets what it writes."""
    library = checkpoints.byte_level()
    library.post_processor = processors.ByteLevel(trim_offsets=True)  # As GPT-2's is.
    library.normalizer = normalizers.NFC()  # As Qwen's is.

    def say(text):
        shard.script = [*library.encode(text).ids, checkpoints.EOS]
        return shard.script

    with Harness(loop) as harness:
        files = checkpoints.files_of(library, chat_template=TEMPLATE)
        shard = harness.shard(files=files, vocab_size=library.get_vocab_size(), step_s=0.001)
        yield harness.router(shard), say


@pytest.mark.parametrize("text", ["Hello 🙂", THOUGHT + "Hello", THOUGHT + two_calls("hermes")])
def test_chats_and_their_chunks_have_openais_shape(agent, text):
    router, say = agent
    say(text)
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    body = {"messages": HELLO, "tools": tools, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = strictly(ChatCompletion, router.http(CHAT, body)[1])
    sent = events(router, CHAT, body | {"stream_options": {"include_usage": True}})
    *chunks, last = (strictly(ChatCompletionChunk, event) for event in sent)
    # OpenAI's reference requires these, though its client does not.
    for choice in whole.choices:
        assert "refusal" in choice.message.model_fields_set & choice.logprobs.model_fields_set
    assert all(event["usage"] is None for event in sent[:-1])
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    thought_tokens = len(say(THOUGHT)) - 1 if THOUGHT in text else 0
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * thought_tokens


def test_completions_and_the_list_of_models_have_openais_shape(agent):
    router, say = agent
    say("Hello 🙂")
    body = {"prompt": ["a", "b"], "logprobs": 2}
    strictly(Completion, router.http(COMPLETIONS, body)[1])
    for event in events(router, COMPLETIONS, body | {"stream_options": {"include_usage": True}}):
        for choice in event["choices"]:  # The client has no type for a chunk, in which this may be null.
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        strictly(Completion, event)
    (model,) = router.http("/v1/models")[1]["data"]
    assert model.pop("max_model_len") == 4096
    strictly(Model, model)


@pytest.mark.parametrize(("path", "body"), [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hello"})])
def test_continuous_usage_counts_each_choice_up_to_each_chunk(agent, path, body):
    router, say = agent
    script = say("Hello world again, hello!")
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = events(router, path, body | {"n": 2, "logprobs": path == CHAT or 0, "stream_options": options})
    seen = [0, 0]
    for chunk in chunks:
        ((choice,), usage), scores = (chunk["choices"], chunk["usage"]), chunk["choices"][0]["logprobs"] or {}
        seen[choice["index"]] += len(scores.get("content") or scores.get("tokens") or ())
        assert usage["completion_tokens"] == seen[choice["index"]]
        assert usage["prompt_tokens"] == last["usage"]["prompt_tokens"] > 0
    assert last["usage"]["completion_tokens"] == sum(seen) == 2 * len(script)


@pytest.mark.parametrize(("stop_in_reasoning", "content"), [(None, None), (True, None), (False, "Paris ")])
def test_a_chat_says_whether_stop_strings_apply_to_its_reasoning(agent, stop_in_reasoning, content):
    router, say = agent
    say(THOUGHT + "Paris world")
    answer = router.http(CHAT, {"messages": HELLO, "stop": "world", "stop_in_reasoning": stop_in_reasoning})[1]
    assert answer["choices"][0]["message"]["content"] == content


def test_no_alternative_is_lost_to_another_that_reads_the_same(router, shard, reference):
    def scores(token_id):
        shard.script = [token_id]
        return router.http(COMPLETIONS, {"prompt": [5], "max_tokens": 1, "logprobs": 3})[1]["choices"][0]["logprobs"]

    partial = scores(reference.token_to_id("<0xE2>"))
    assert partial["tokens"] == ["bytes:\\xe2"]
    assert partial["top_logprobs"] == [{"bytes:\\xe2": -0.125, "bytes:\\xe3": -1.125, "bytes:\\xe4": -2.125}]
    spare = reference.get_vocab_size()  # Rows of the embedding that the tokenizer has no token for.
    expected = {"": -0.125, f"token_id:{spare + 1}": -1.125, f"token_id:{spare + 2}": -2.125}
    assert scores(spare)["top_logprobs"] == [expected]


def parts(router, body, stream=False):
    """The text, cut at the offsets."""
    body = {"logprobs": 0, "echo": True} | body
    answers = events(router, COMPLETIONS, body) if stream else [router.http(COMPLETIONS, body)[1]]
    text = "".join(answer["choices"][0]["text"] for answer in answers)
    starts = [at for answer in answers for at in answer["choices"][0]["logprobs"]["text_offset"]]
    return [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"prompt": "<s>Hello world"}, ["<s>", "Hello", " world", " Paris.", " again,", ""]),
        ({"prompt": "Hello</s>world"}, ["", "Hello", "</s>", "world", " Paris.", " again,", ""]),
        ({"prompt": ""}, ["", "Paris.", " again,", ""]),
        ({"prompt": "", "echo": False}, ["Paris.", " again,", ""]),
        ({"prompt": [1]}, ["<s>", "Paris.", " again,", ""]),
    ],
)
def test_offsets_allow_for_the_spaces_that_sentencepiece_adds_and_drops(router, say, body, expected, stream):
    say("Paris. again,")
    assert parts(router, body, stream) == expected


def test_offsets_allow_for_a_leading_space_that_stands_in_for_sentencepieces_own(harness):
    library = checkpoints.sentencepiece()
    library.normalizer, library.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="first")  # Mistral's.
    router = harness.router(harness.shard(files=checkpoints.files_of(library)))
    assert parts(router, {"prompt": " Hello world", "max_tokens": 0}) == ["", " Hello", " world"]


def test_offsets_allow_for_a_normalizer_and_for_bytes_that_are_no_character(agent):
    router, say = agent
    script = say("🙂Hello")
    del script[1:4]
    cut = parts(router, {"prompt": "e\u0301 world  again"})
    assert cut == ["", "e\u0301", " world", " ", " again", "\ufffd", "Hello", ""]


def test_long_arrays_arrive_whole_and_in_order(router, reference):
    prompt, count = [30 + at % 200 for at in range(1500)], 700
    scores = [*(-(at + 1) / 8 for at in range(len(prompt) - 1)), *(-(at + 1) / 8 for at in range(count))]
    body = {"prompt": prompt, "echo": True, "logprobs": 5, "max_tokens": count, "n": 2, "seed": 1}
    whole, streamed = router.http(COMPLETIONS, body)[1]["choices"], events(router, COMPLETIONS, body)
    for choice in whole:
        assert choice["logprobs"]["token_logprobs"] == [None, *scores]
        own = [event["choices"][0]["logprobs"] for event in streamed if event["choices"][0]["index"] == choice["index"]]
        assert {name: [item for part in own for item in part[name]] for name in own[0]} == choice["logprobs"]
    responses = list(router.client.generate(token_ids=prompt, prompt_logprobs=True, max_new_tokens=2, n=2))
    firsts = [next(each for each in responses if each.index == index) for index in range(2)]
    expected = list(zip(prompt[1:], scores[:-count], strict=True))
    for first in firsts:
        assert [(each.token_id, each.logprob) for each in first.prompt_logprobs] == expected
        assert first.token_ids
