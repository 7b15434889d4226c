"""Tools, reasoning and formats, from a conversation to the prompt and back to the official client."""

import json

import openai
import pytest

from shoal import ShoalError
from shoal_cli.flags import Flags
from shoal_router.settings import RouterSettings
from tests.router import checkpoints
from tests.router.dialects import ARGUMENTS, HELLO, TEMPLATE, TOOLS, dialect, joined, prepared, two_calls, written
from tests.router.harness import Harness, wait_until

pytestmark = pytest.mark.slow

FUNCTIONS = [{"type": "function", "function": tool} for tool in TOOLS]
CALLED = [
    *HELLO,
    {"role": "assistant", "tool_calls": [{"id": "call_1", "name": "weather", "arguments": '{"city":"Oslo"}'}]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
]


@pytest.fixture(scope="module")
def reference():
    return dialect()[1]


@pytest.fixture(scope="module")
def shared_pair(loop, reference, tmp_path_factory):
    """Its template comes from a file that was saved on Windows, and shows the format of calls and reasoning."""
    path = tmp_path_factory.mktemp("my templates") / "chat.jinja"
    path.write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    files = checkpoints.files_of(reference, chat_template="overridden")
    with Harness(loop) as harness:
        shard = harness.shard(files=files, vocab_size=reference.get_vocab_size(), step_s=0.001)
        yield shard, harness.router(shard, chat_template=str(path))


def prompt_of(request, library):
    return library.decode(request.prompt_ids, skip_special_tokens=False)


def test_calls_and_reasoning_agree_streamed_and_not_and_go_back_into_the_prompt(api, say, shard, reference):
    say(f"Hm.</think>\n\n{two_calls('hermes')}")
    options = {"model": "fake", "tools": FUNCTIONS, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    whole = api.chat.completions.create(messages=HELLO, **options).choices[0]
    with api.chat.completions.stream(messages=HELLO, **options) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in whole, streamed:
        message = choice.message
        calls = [(call.type, call.function.name, call.function.arguments) for call in message.tool_calls]
        assert calls == [("function", "weather", ARGUMENTS), ("function", "weather_now", "{}")]
        assert (message.reasoning_content, message.content or None, choice.finish_reason) == ("Hm.", None, "tool_calls")
    first, second = whole.message.tool_calls
    assert first.id != second.id

    say("Hm.</think>Rain")
    result = {"role": "tool", "tool_call_id": first.id, "content": "Wet"}
    answer = api.chat.completions.create(messages=[*HELLO, whole.message, result], **options).choices[0]
    assert (answer.message.content, answer.message.tool_calls, answer.finish_reason) == ("Rain", None, "stop")
    prompt = prompt_of(shard.submitted[-1], reference)
    assert json.loads(prompt.partition("\n")[0])["function"]["parameters"] == TOOLS[0]["parameters"]
    assert f"<tool_call>{first.id} weather {ARGUMENTS}" in prompt
    assert prompt.endswith(f"tool {first.id}: Wet</s>assistant:<think>\n")


@pytest.mark.parametrize("tokens_per_step", [1, 1000])
def test_openais_client_announces_every_call_however_tokens_merge(api, say, shard, monkeypatch, tokens_per_step):
    monkeypatch.setattr(shard, "tokens_per_step", tokens_per_step)
    say(two_calls("hermes"))
    with api.chat.completions.stream(model="fake", messages=HELLO, tools=FUNCTIONS) as stream:
        done = [(event.name, event.arguments) for event in stream if event.type == "tool_calls.function.arguments.done"]
        assert stream.get_final_completion().choices[0].finish_reason == "tool_calls"
    assert done == [("weather", ARGUMENTS), ("weather_now", "{}")]


def test_arguments_stream_before_the_call_ends_and_a_lost_shard_changes_nothing(router, say, shard, reference):
    script = say(two_calls("hermes"))
    shard.script = reference.encode(two_calls("hermes").partition("rich")[0]).ids
    stream, responses = router.client.generate(messages=HELLO, tools=TOOLS, tool_choice="required"), []
    while joined(responses)[2] != [("weather", '{"city": "Zü')]:
        responses.append(next(stream))
    serving = shard.state
    shard.fail("killed")
    wait_until(lambda: not router.healthy())
    shard.script, shard.state = script, serving
    assert joined([*responses, *stream]) == ("", "", [("weather", ARGUMENTS), ("weather_now", "{}")])
    before, after = shard.submitted
    assert after.output_ids
    assert after.sampling.grammar == before.sampling.grammar != ""


def test_a_call_that_the_length_cuts_short_says_so(api, say):
    tokens = len(say(two_calls("hermes").partition("rich")[0])) - 1
    choice = api.chat.completions.create(model="fake", messages=HELLO, tools=FUNCTIONS, max_tokens=tokens).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"city": "Zü')


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_a_stop_string_cuts_short_is_not_reported_as_finished(api, say, stream):
    say(two_calls("hermes"))
    options = {"tools": FUNCTIONS, "tool_choice": "required", "stop": "rich", "stream": stream}
    answer = api.chat.completions.create(model="fake", messages=HELLO, **options)
    assert (list(answer)[-1] if stream else answer).choices[0].finish_reason == "stop"


def test_the_flag_for_stop_strings_in_reasoning_is_a_default_for_requests(harness, shard, say):
    flags = Flags("router", "", [RouterSettings], {"shard": (shard.address,)})
    given = [[], ["--stop-in-reasoning"], ["--stop-in-reasoning", "false"], ["--stop_in_reasoning=false"]]
    assert [flags.parse(each, {})[0].stop_in_reasoning for each in given] == [True, True, False, False]
    router, thought = harness.router(shard, chat_template=TEMPLATE, stop_in_reasoning=False), "<think>The END</think>"
    thought_tokens = len(say(thought)) - 1
    say(f"{thought}Yes END")
    for fields, expected in ({}, ("The END", "Yes ")), ({"stop_in_reasoning": True}, ("The ", None)):
        answer = router.http("/v1/chat/completions", {"messages": HELLO, "stop": "END"} | fields)[1]
        message = answer["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == expected
        assert fields or answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == thought_tokens


def test_strict_calls_are_checked_where_the_shard_can_run_no_grammar(harness, reference):
    script = reference.encode(two_calls("hermes").replace("city", "town")).ids
    files = checkpoints.files_of(reference, chat_template=TEMPLATE)
    shard = harness.shard(files=files, vocab_size=reference.get_vocab_size(), script=script, eos_token_ids=[])
    client, tools = harness.router(shard).client, [TOOLS[0] | {"strict": True}]
    with pytest.raises(ShoalError, match="The call of weather does not fit its schema"):
        list(client.generate(messages=HELLO, tools=tools, stop="weather_now"))
    assert shard.submitted[0].sampling.grammar == ""


def test_grpc_tells_the_formats_and_tokenizes_with_tools(router, say, shard):
    say("Hello")
    options = {"messages": CALLED, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    list(router.client.generate(**options))
    assert router.client.tokenize(**options) == shard.submitted[0].prompt_ids
    info = router.client.model_info()
    assert (info.tool_call_parser, info.splits_reasoning) == ("hermes", True)


SCHEMA = {"type": "integer"}


@pytest.mark.parametrize(
    ("native", "spellings"),
    [
        ({"json_schema": SCHEMA}, [
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
            {"guided_json": SCHEMA}, {"guided_json": json.dumps(SCHEMA)}, {"json_schema": json.dumps(SCHEMA)},
            {"structured_outputs": {"json": SCHEMA, "regex": None}, "response_format": {"type": "text"}},
        ]),
        ({"json_object": True}, [
            {"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}},
        ]),
        ({"regex": "a+"}, [{"regex": "a+"}, {"guided_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}]),
        ({"choice": ["a", "b"]}, [{"guided_choice": ["a", "b"]}, {"structured_outputs": {"choice": ["a", "b"]}}]),
        ({"tools": TOOLS, "tool_choice": {"name": "weather"}}, [
            {"tools": FUNCTIONS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        ]),
    ],
)  # fmt: skip
def test_every_spelling_of_a_format_gives_the_same_grammar(api, router, shard, say, native, spellings):
    say("a")
    list(router.client.generate(messages=HELLO, **native))
    for spelling in spellings:
        api.chat.completions.create(model="fake", messages=HELLO, extra_body=spelling)
    (grammar,) = {request.sampling.grammar for request in shard.submitted}
    assert grammar


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_json": {"type": "foo"}}, "guided_json"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "foo"}}}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
        ({"regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"regex": "a", "min_tokens": 1}, "min_tokens"),
        ({"tools": [{"function": {"name": ""}}]}, "tools[0].function.name"),
        ({"tools": [{"type": "web_search", "function": {"name": "f"}}]}, "tools[0].type"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tools": FUNCTIONS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
    ],
)
def test_refusals_name_the_field_as_it_was_sent(router, fields, param):
    status, answer = router.http("/v1/chat/completions", {"messages": HELLO} | fields)
    assert (status, answer["error"]["param"]) == (400, param)


@pytest.mark.parametrize("name", ["deepseekv3", "hermes"])
def test_a_template_that_pastes_arguments_gets_text_and_one_that_ignores_tools_is_told_of_them(name):
    template = (
        "{% for m in messages %}{% if m.content is none %}{{ '>' + m.tool_calls[0].function.arguments }}"
        "{% else %}{{ m.role + ':' + m.content + (m.tool_calls[0].function.arguments if m.tool_calls else '') }}"
        "{% endif %}{% endfor %}"
    )
    model, library = dialect(name, template=template)
    prompt = prompt_of(prepared(model, CALLED, tools=TOOLS).shard_request, library)
    assert prompt.endswith('user:Hello>{"city":"Oslo"}tool:Rain')
    assert prompt.startswith('system:You can call these tools:\n{"name": "weather"')


def test_a_template_that_pastes_arguments_and_searches_the_content_gets_text_for_both():
    template = "{{ '</think>' in messages[1].content }}{{ ' ' + messages[1].tool_calls[0].function.arguments }}"
    model, library = dialect("deepseekv3", template=template)
    assert prompt_of(prepared(model, CALLED).shard_request, library) == 'False {"city":"Oslo"}'


def test_mistral_gets_call_ids_of_nine_characters_whatever_the_client_kept():
    model, library = dialect("mistral", template="{{ messages[1].tool_calls[0].id }} {{ messages[2].tool_call_id }}")
    called, answered = prompt_of(prepared(model, CALLED).shard_request, library).split()
    assert (len(called), called.isalnum(), answered) == (9, True, called)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"chat_template": "chatml"}, "--chat-template .* No such file"),
        ({"chat_template": "{% for message in messages %}"}, "--chat-template .* line 1"),
        ({"tool_call_parser": "pythonic"}, "--tool-call-parser must be one of auto, hermes"),
        ({"reasoning_parser": "kimi"}, "--reasoning-parser must be one of"),
    ],
)
def test_bad_flags_are_refused_at_the_start(flags, message):
    with pytest.raises(ValueError, match=message):
        RouterSettings(("a:1",), **flags)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"\bab\b"}, "an ab", "a cab"),
        ({"pattern": r"^(.)\1$"}, "aa", "ab"),
        ({"type": "float", "minimum": 1}, 1.5, 0.5),
        ({"type": "object", "required": True, "enum": None}, {}, 1),
    ],
)
def test_a_strict_call_is_judged_by_what_has_a_meaning_where_no_grammar_can_hold_it(api, say, schema, good, bad):
    def finish_reason(value):
        say(written("hermes", [("f", json.dumps({"v": value}))]))
        function = {"name": "f", "parameters": {"properties": {"v": schema}}, "strict": True}
        reply = api.chat.completions.create(
            model="a", messages=HELLO, tools=[{"type": "function", "function": function}]
        )
        return reply.choices[0].finish_reason

    assert finish_reason(good) == "tool_calls"
    with pytest.raises(openai.BadRequestError, match="The call of f does not fit its schema"):
        finish_reason(bad)
