"""What holds for every answer: made up at random, with faults in it, and ended and read at any tokens."""

import json
import random
from dataclasses import replace

import pytest

from shoal.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tests.router.dialects import ARGUMENTS, TAG_KINDS, TOOLS, WRITTEN, dialect, joined, prepared, responses_to, written

LONG = " capital" * 40
VALID = ["{}", ARGUMENTS, '{"a": [1, {"name": null}], "b": -1.5e3}', f'{{"city": "{LONG}"}}']
BROKEN = [
    *('{"city": "Oslo}', '{"a": {"b": 1', '{"city: "Oslo"}', '{"city": "Oslo\\"}', '{"a": [1}', '{"a": 1,}'),
    *("{'a': 1}", '{"a": True}', '{"a": NaN}', '{"a": "\\x"}', f'{{"city": "{LONG}}}', f'{{"city": "{LONG}" "b"}}'),
    f'{{"a": {{"city": "{LONG}"',
]


def check_one(rng, name, model, library, request):
    calls = [(rng.choice(TOOLS)["name"], rng.choice(rng.choice([VALID, BROKEN]))) for _ in range(rng.randint(1, 4))]
    valid = [(tool, json.loads(arguments)) for tool, arguments in calls if arguments in VALID]
    thought = rng.choice(["", "<think>Hm 🙂</think>\n\n", f"<think>{written(name, calls[:1])}</think>", "<think>Hm "])
    prose = "" if name == "llama3" or thought.endswith(" ") else rng.choice(["", "I will look.\n"])
    token_ids = library.encode(thought + prose + written(name, calls)).ids
    is_whole = rng.random() < 0.5
    if not is_whole:
        del token_ids[rng.randrange(len(token_ids)) :]
    reason = FINISH_REASON_STOP if is_whole else rng.choice([FINISH_REASON_STOP, FINISH_REASON_LENGTH])
    if not is_whole:
        markup = replace(request.markup, stop_in_reasoning=rng.random() < 0.5)
        request = replace(request, markup=markup, stop=rng.choice([(), (), ("rich", "m 🙂")]))

    whole = responses_to(request, model, token_ids, bool, reason)
    last, (_, text, found) = whole[-1], joined(whole)
    for share in 1, 0.2:
        streamed = responses_to(request, model, token_ids, lambda share=share: rng.random() < share, reason)
        assert joined(streamed) == joined(whole)
        assert (streamed[-1].usage, streamed[-1].unfinished_call) == (last.usage, last.unfinished_call)

    for shown in text, *(arguments for _, arguments in found):
        assert not [tag for tag in request.markup.tags if tag in shown]

    parsed = [(tool, value) for tool, arguments in found if (value := loaded(arguments)) is not None]
    assert last.unfinished_call == (len(parsed) < len(found))
    # Only a call that was too long to withhold, or that the limit cut, is ever sent unfinished.
    sent_early = found[:-1] if last.finish_reason == FINISH_REASON_LENGTH else found
    assert all(loaded(arguments) is not None or len(arguments) > 250 for _, arguments in sent_early)
    if is_whole:
        assert parsed == valid
    return {"unfinished" if last.unfinished_call else "finished" if found else "none"}


def loaded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


@pytest.mark.parametrize(
    "tags", [pytest.param(tags, marks=[pytest.mark.slow] * (tags != "special")) for tags in TAG_KINDS]
)
@pytest.mark.parametrize("name", WRITTEN)
def test_streams_agree_no_tag_leaks_and_finished_calls_parse(name, tags):
    model, library = dialect(name, tags)
    seen, request = set(), prepared(model, tools=TOOLS)
    for seed in range(50):
        print("seed", seed)
        seen |= check_one(random.Random(f"{name} {tags} {seed}"), name, model, library, request)
    assert seen == {"none", "finished", "unfinished"}
