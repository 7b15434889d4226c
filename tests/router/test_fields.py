"""A field that would change the answer is obeyed, refused or logged, under whichever server's name it comes."""

import pytest

from tests.router.dialects import HELLO

COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def required(**function):
    return {"tools": [{"type": "function", "function": {"name": "f"} | function}], "tool_choice": "required"}


def body_for(path, fields):
    if path == GENERATE:
        return {"text": "Hello", "sampling_params": {"seed": 1} | fields}
    return {"seed": 1, "messages" if path == CHAT else "prompt": HELLO if path == CHAT else "Hello"} | fields


@pytest.mark.parametrize(
    ("path", "foreign", "own"),
    [
        (CHAT, {"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        (CHAT, {"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        (CHAT, {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
         {"guided_json": SCHEMA}),
        (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, {"json_schema": {"type": "object"}}),
        (COMPLETIONS, {"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        (CHAT, {"n_predict": -1, "mirostat": 0, "tfs_z": 1.0, "top_n_sigma": -1}, {}),
        (CHAT, {"top_k": 3, "extra_body": {"top_k": 3, "trace": "a", "echo": False}}, {"top_k": 3}),
        (CHAT, required(parameters={}) | {"max_tokens": 9}, required() | {"max_tokens": 9}),
        (CHAT, required(strict="true") | {"max_tokens": 9}, required(strict=True) | {"max_tokens": 9}),
    ],
)  # fmt: skip
def test_another_servers_spelling_gives_the_same_request(router, shard, say, caplog, path, foreign, own):
    say("Hello")
    assert [router.http(path, body_for(path, fields))[0] for fields in (foreign, own)] == [200, 200]
    assert shard.submitted[0].sampling == shard.submitted[1].sampling
    assert "ignores" not in caplog.text


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        *((CHAT, body_for(CHAT, {name: value}), name) for name, value in [
            ("mirostat", 2), ("dry_multiplier", 0.8), ("num_beams", 4), ("system", "Be brief"), ("repeat_penalty", 0),
            ("max_output_tokens", 10**6), ("stop_sequences", [None]),
        ]),
        (CHAT, body_for(CHAT, {"extra_body": {"chat_template_kwargs": {"a": 1}}}), "extra_body.chat_template_kwargs"),
        (COMPLETIONS, body_for(COMPLETIONS, {"sampling_params": {"temperature": 0}}), "sampling_params.temperature"),
        (COMPLETIONS, body_for(COMPLETIONS, {"min_new_tokens": 2, "regex": ".*"}), "min_new_tokens"),
        (CHAT, {"messages": [*HELLO, {"role": "assistant", "content": "A", "prefix": True}]}, "messages[].prefix"),
        (GENERATE, body_for(GENERATE, {"guided_regex": "a"}), "sampling_params.guided_regex"),
        (GENERATE, body_for(GENERATE, {"cache_salt": "a"}), "sampling_params.cache_salt"),
        (GENERATE, {"text": "Hello", "temperature": 0}, "temperature"),
    ],
)  # fmt: skip
def test_what_is_ignored_gets_an_answer_and_one_warning(router, shard, caplog, path, body, name):
    shard.script = [2]
    assert [router.http(path, body)[0] for _ in range(2)] == [200, 200]
    assert caplog.text.count("which Shoal ignores") == caplog.text.count(f"the field {name},") == 1


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, GENERATE])
def test_either_of_sglangs_salts_keeps_requests_apart_on_every_route(router, shard, say, path):
    say("Hello")
    salts = {}, {"cache_salt": "ab"}, {"extra_key": "ab"}, {"cache_salt": "a", "extra_key": "b"}, {"extra_key": "c"}
    salts += {"cache_salt": 0}, {"cache_salt": 7}, {"extra_key": ["c"]}
    for salt in salts:
        assert router.http(path, body_for(path, {}) | salt)[0] == 200
    assert len({request.cache_salt for request in shard.submitted}) == len(salts)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETIONS, {"prompt": [5] * 4096}, "prompt"),
        (COMPLETIONS, {"prompt": [[5], [5] * 5000], "stream": True}, "prompt[1]"),
        (COMPLETIONS, {"prompt": [5] * 4090}, "max_tokens"),
        (CHAT, {"messages": HELLO, "max_completion_tokens": 4096}, "max_completion_tokens"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 5000}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 2**21}]}, "messages"),
        (GENERATE, {"input_ids": [5] * 4000}, "max_new_tokens"),
    ],
)  # fmt: skip
def test_what_overflows_the_context_has_the_code_and_the_words_that_agents_look_for(router, path, body, param):
    status, answer = router.http(path, body)
    assert (status, answer["error"]["code"], answer["error"]["param"]) == (400, "context_length_exceeded", param)
    # One of the phrases in LiteLLM's `is_error_str_context_window_exceeded`.
    assert "this model's maximum context length is 4096 tokens" in answer["error"]["message"].lower()
