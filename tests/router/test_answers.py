"""Reasoning, content and calls, however the tokens fall and however they are grouped."""

import random
from dataclasses import replace
from itertools import product

import pytest

from shoal.v1.common_pb2 import FINISH_REASON_STOP
from shoal_router.output import Output
from shoal_router.text.tool_formats import choose_format
from tests.router import checkpoints
from tests.router.dialects import ARGUMENTS, TAG_KINDS, TOOLS, WRITTEN, dialect, joined, prepared, two_calls

BOTH = [("weather", ARGUMENTS), ("weather_now", "{}")]
every_dialect = pytest.mark.parametrize(
    ("name", "tags", "make"),
    [
        (name, tags, make)
        for name, tags, make in product(WRITTEN, TAG_KINDS, (checkpoints.byte_level, checkpoints.sentencepiece))
        # DeepSeek's tags hold the character that SentencePiece writes for a space.
        if not (name.startswith("deepseek") and tags == "pieces" and make is checkpoints.sentencepiece)
    ],
)


def responses_to(request, model, token_ids, cuts):
    """`cuts` says after each token whether the client reads."""
    output, responses = Output(request, model.tokenizer), []
    for token_id in token_ids:
        output.add_token(token_id)
        if output.finish_reason:
            break
        if cuts():
            responses.append(output.take())
    output.finish(FINISH_REASON_STOP)
    return [*responses, output.take()]


def read(text, model_and_library, **options):
    model, library = model_and_library
    request, token_ids = prepared(model, **{"tools": TOOLS} | options), library.encode(text).ids
    streamed, whole = (joined(responses_to(request, model, token_ids, cuts)) for cuts in (lambda: True, bool))
    assert streamed == whole
    return whole


@every_dialect
def test_calls_are_read_as_the_models_write_them(name, tags, make):
    prose = "" if name == "llama3" else "I will look."
    text = f"<think>\nIs it {two_calls(name)}?</think>\n\n{prose}\n{two_calls(name)}"
    assert read(text, dialect(name, tags, make)) == (f"\nIs it {two_calls(name)}?", prose, BOTH)


@every_dialect
def test_any_tokens_in_any_grouping_give_the_unstreamed_answer(name, tags, make):
    model, library = dialect(name, tags, make)
    calls, seen = two_calls(name), set()
    requests = [
        prepared(model, tools=TOOLS, chat_template_kwargs={"enable_thinking": state}, parallel_tool_calls=bool(state))
        for state in (True, False, None)
    ]
    parts = ["<think>", "</think>", "</thi", "<", "\n", " ", "Hello", "🙂", "{", "}", '"', *model.tool_format.tags]
    for seed in range(60):
        rng, token_ids = random.Random(seed), []
        for _ in range(rng.randint(1, 6)):
            cut = rng.randrange(len(calls))
            token_ids += library.encode(rng.choice([calls, calls, calls[:cut], calls[cut:], *rng.sample(parts, 5)])).ids
            token_ids += rng.choices(range(3, library.get_vocab_size()), k=rng.choice([0, 0, 0, 2]))
        request = replace(rng.choice(requests), stop=rng.choice([(), ("rich", "o<"), ("</think>!", "now")]))
        whole = responses_to(request, model, token_ids, bool)
        for share in 1, 0.2:
            streamed = responses_to(request, model, token_ids, lambda: rng.random() < share)  # noqa: B023
            assert (joined(streamed), streamed[-1].usage) == (joined(whole), whole[-1].usage), seed
        seen |= {part for part, value in enumerate(joined(whole)) if value}
    assert seen == {0, 1, 2}


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (True, "Hm.</think>\n\nYes", ("Hm.", "Yes")),
        (True, "<think>Hm.</think>Yes", ("Hm.", "Yes")),
        (True, "Hm.</thi", ("Hm.</thi", "")),
        (None, "\n<think>Hm.</think>Yes", ("Hm.", "Yes")),
        (None, " Yes <think> ", ("", " Yes <think> ")),
        (None, "<thi", ("", "<thi")),
        (False, "<think>Yes", ("", "<think>Yes")),
    ],
)
def test_the_rendered_prompt_decides_whether_reasoning_has_begun(thinking, text, expected):
    assert read(text, dialect(tags="pieces"), chat_template_kwargs={"enable_thinking": thinking})[:2] == expected


def test_reasoning_can_stay_in_the_text():
    text = "<think>Hm.</think>\n\nYes"
    assert read(text + two_calls("hermes"), dialect(), separate_reasoning=False) == ("", text, BOTH)


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "weather"}</tool_call>', "", [("weather", '{"a": 1}')]),
        ("hermes", '<tool_call>{"name":"weather_now"}\n</tool_call> Done', " Done", [("weather_now", "{}")]),
        ("hermes", '<tool_call>{"name":"weather","arguments":{"</tool_call>', "", [("weather", '{"</tool_call>')]),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {}}\n</tool_', "", [("weather", "{}")]),
        ("hermes", 'See <tool_call>{"name": "other", "arguments": {}}</tool_call>', None, []),
        ("hermes", "Use <tool_call> for that. ", None, []),
        ("llama3", '{"name": "Ada", "parameters": {"name": "weather", "parameters": {}}}', None, []),
        ("llama3", '<|python_tag|>{"type": "function", "name": "weather", "parameters": {}}', "", [("weather", "{}")]),
        ("mistral", '[TOOL_CALLS][{"name": "weather", "arguments": {}, "id": "abcdefghi"}]', "", [("weather", "{}")]),
        ("mistral 3", "[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{}", "", [("weather", "{}")]),
    ],
)  # fmt: skip
def test_unusual_calls_are_read_and_what_is_no_call_stays_text(name, text, content, calls):
    assert read(text, dialect(name, "pieces")) == ("", text if content is None else content, calls)


def test_only_the_first_call_is_kept_without_parallel_calls():
    assert read(two_calls("hermes"), dialect(), parallel_tool_calls=False) == ("", "", BOTH[:1])


def test_nothing_is_a_call_when_the_choice_is_none():
    assert read(two_calls("hermes"), dialect(tags="added"), tool_choice="none") == ("", two_calls("hermes"), [])


def test_the_flag_overrides_the_template_and_unknown_formats_are_not_guessed():
    assert choose_format("qwen25", "[TOOL_CALLS]").family == "hermes"
    assert choose_format("mistral", "[TOOL_CALLS] name [ARGS]").call[1] == "[ARGS]"
    assert choose_format("auto", "<tool_call>\n<function=") is choose_format("auto", "<tool_call><arg_key>") is None
    assert choose_format("auto", "{{ messages }}") is None
