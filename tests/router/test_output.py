"""Streamed text against the unstreamed text of the tokenizers library."""

import random

import pytest

from shoal.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from shoal.v1.shard_pb2 import ShardRequest, TokenSampling
from shoal_router.output import Output
from shoal_router.request import Prepared
from shoal_router.text.detokenizer import Detokenizer
from shoal_router.text.tokenizer import Tokenizer
from tests.router import checkpoints
from tests.router.harness import text_of, tokens_of

WORDS = ["Hello", " world", " ", "aa", "a", "ab", "🙂", "é", "日本語", " Paris.", "\n", "<s>", "\ufffd"]


@pytest.fixture(scope="module", params=[checkpoints.byte_level, checkpoints.sentencepiece])
def pair(request):
    library = request.param()
    return Tokenizer(library.to_str(), {}, {}), library


def stream(tokenizer, prompt, token_ids, rng, stop=(), min_tokens=0, is_chat=False):
    sampling = TokenSampling(max_new_tokens=len(token_ids), min_new_tokens=min_tokens, stop_token_ids=[checkpoints.EOS])
    output = Output(Prepared(ShardRequest(prompt_ids=prompt, sampling=sampling), stop, is_chat), tokenizer)
    responses = []
    for token_id in token_ids:
        output.add_token(token_id)
        if output.finish_reason:
            return [*responses, output.take()]
        if rng.random() < 0.5:
            responses.append(output.take())
    raise AssertionError("the output never ended")


def unstreamed(library, prompt, token_ids, stop):
    """Decodes every prefix from scratch, and returns the text, the tokens used and the reason."""
    skip = len(library.decode(prompt))
    whole = library.decode(prompt + token_ids)[skip:]
    for count in range(1, len(token_ids) + 1):
        text = library.decode(prompt + token_ids[:count])[skip:].rstrip("\ufffd")
        if starts := [text.find(string) for string in stop if string in text]:
            return text[: min(starts)], count, FINISH_REASON_STOP
    return whole, len(token_ids), FINISH_REASON_LENGTH


def test_any_grouping_gives_the_unstreamed_text_tokens_and_usage(pair):
    tokenizer, library = pair
    prompt, reasons = library.encode("The capital is").ids, set()
    for seed in range(500):
        rng = random.Random(seed)
        text = "".join(rng.choices(WORDS[:-1], k=rng.randint(1, 14))) + "!"
        token_ids = library.encode(text, add_special_tokens=False).ids
        # Slices of the text start and end mid-token, and those with a wrong ending are held back and then let go.
        starts = rng.choices(range(len(text)), k=rng.randint(0, 3))
        stop = tuple(text[start : start + rng.randint(1, 6)] + rng.choice(["", "#"]) for start in starts)
        responses = stream(tokenizer, prompt, token_ids, rng, stop)
        expected, count, reason = unstreamed(library, prompt, token_ids, stop)
        last = responses[-1]
        assert (text_of(responses), tokens_of(responses)) == (expected, token_ids[:count]), seed
        assert (last.finish_reason, last.usage.completion_tokens) == (reason, count), seed
        reasons.add(reason)
    assert len(reasons) == 2


def test_random_bytes_decode_as_the_library_decodes_them():
    library = checkpoints.byte_level()
    tokenizer = Tokenizer(library.to_str(), {}, {})
    for seed in range(300):
        rng = random.Random(seed)
        token_ids = rng.choices(range(3, library.get_vocab_size() + 5), k=40)
        assert text_of(stream(tokenizer, [checkpoints.BOS], token_ids, rng)) == library.decode(token_ids), seed


def test_endless_invalid_utf8_is_not_held_back(pair):
    tokenizer, _ = pair
    lead_byte = next(token_id for token_id in range(300) if tokenizer.token_bytes[token_id] == b"\xf0")
    detokenizer = Detokenizer(tokenizer)
    assert [detokenizer.add(lead_byte) for _ in range(1000)] == ["", *"\ufffd" * 999]
    assert detokenizer.flush() == "\ufffd"


def test_a_character_begun_in_the_prompt_is_finished_in_the_output(pair):
    tokenizer, library = pair
    token_ids = library.encode("Hello 🙂").ids
    assert text_of(stream(tokenizer, token_ids[:-1], token_ids[-1:], random.Random(0))) == "🙂"


def test_a_real_replacement_character_survives(pair):
    tokenizer, library = pair
    token_ids = library.encode("".join(WORDS)).ids
    assert text_of(stream(tokenizer, [checkpoints.BOS], token_ids, random.Random(0))) == library.decode(token_ids)


@pytest.mark.parametrize(("is_chat", "expected"), [(False, " Paris."), (True, "Paris.")])
def test_a_sentencepiece_space_joins_a_completion_to_its_prompt_but_does_not_start_a_chat(is_chat, expected):
    library = checkpoints.sentencepiece()
    prompt, answer = library.encode("France is").ids, library.encode("Paris.", add_special_tokens=False).ids
    responses = stream(Tokenizer(library.to_str(), {}, {}), prompt, answer, random.Random(0), is_chat=is_chat)
    assert text_of(responses) == expected


def test_stop_strings_do_not_match_within_the_minimum():
    library = checkpoints.byte_level()
    token_ids = [library.token_to_id(letter) for letter in "a.b.c"]
    responses = stream(Tokenizer(library.to_str(), {}, {}), [1], token_ids, random.Random(0), (".", ".x"), min_tokens=2)
    assert (text_of(responses), tokens_of(responses)) == ("a.b", token_ids[:4])
