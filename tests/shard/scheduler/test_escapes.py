"""Each way in which JSON can spell a string, under the grammars that routers write."""

import json

import pytest
from tokenizers import Tokenizer

from shoal.v1.common_pb2 import FINISH_REASON_STOP, ModelInfo
from shoal_router.schema import json_rule
from shoal_shard.scheduler.grammar import Grammars
from tests.router import checkpoints
from tests.support.engine import LocalShard, request
from tests.support.reciter import EOS, save_reciter

STRING = {"type": "string"}


@pytest.fixture(
    scope="module",
    params=[(checkpoints.byte_level, [r"\/", r"a\/\/", r'\/"']), (checkpoints.sentencepiece, ["/\\", "/b"])],
)
def can_write(request):
    make, added = request.param
    library = make()
    library.add_tokens(added)
    model = ModelInfo(vocab_size=library.get_vocab_size(), eos_token_ids=[checkpoints.EOS])
    grammars, library.normalizer = Grammars(library.to_str().encode(), model), None

    def can_write(rule, *pieces):
        constraint = grammars.start(f"start: {rule}", []).result()
        for token in [*(id_ for piece in pieces for id_ in library.encode(piece, None, False, False).ids), 2]:
            if not grammars.masks([constraint])[0, token // 32] >> token % 32 & 1:
                return False
            assert constraint.advance(token) is None
        return True

    return can_write


@pytest.mark.parametrize(
    "text",
    [
        r'"M\u00fcnchen"',
        r'"\u00FC\u0041"',
        r'"\ud83d\ude42"',
        r'"\/a\/\/b"',
        r'"\/"',
        r'"\\/\\\/"',
        '"a\x7f"',
        r'"\"\b\f\n\r\t"',
    ],
)
def test_every_spelling_can_be_written_and_counts_as_its_characters(can_write, text):
    length = len(json.loads(text))
    for spell in (str.split, list):  # As the tokenizer would, and a character at a time.
        assert can_write(json_rule(STRING), *spell(text))
        assert can_write(json_rule({"type": "object"}), *spell(f"{{{text}:[{text}]}}"))
        assert can_write(json_rule(STRING | {"minLength": length, "maxLength": length}), *spell(text))
        assert not can_write(json_rule(STRING | {"maxLength": length - 1}), *spell(text))
        assert not can_write(json_rule(STRING | {"minLength": length + 1}), *spell(text))


@pytest.mark.parametrize("pattern", [".+", "^[^<>]*$", r"^\S{3}$", r"^[\p{L}\p{So}\p{P}\s]+$"])
@pytest.mark.parametrize(
    "text", [r'"f\u00fcr"', r'"\u00C9\u4e2d\u0027"', r'"a\ud83d\ude42b"', r'"\\u\u00fc"', r'"\u005c\u00dfe"']
)
def test_a_pattern_takes_the_escapes_of_its_characters(can_write, pattern, text):
    for spell in (str.split, list):
        assert can_write(json_rule(STRING | {"pattern": pattern}), *spell(text))


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        *(
            (json_rule(STRING | {"pattern": "^[^<ü]{1,2}$"}), text)
            for text in (r'"\u003c"', r'"\u00fc"', r'"\ud83d"', r'"\ude42"', r'"\u00f"', r'"\u00e9ab"', r'"\\u00e9"')
        ),
        (r"/[^4]*/ | " + json_rule({"type": "null"}), r"\u4e2d"),
        (json_rule(STRING), r'"\ud83d"'),
        (json_rule(STRING), r'"\ud83d\/"'),
        (json_rule(STRING), r'"a"\/'),
        (json_rule(STRING | {"pattern": "^[^/]*$"}), r'"\/"'),
        (json_rule(STRING | {"pattern": "^[a-z0-9]*$"}), '"/"'),
        (r"/[^\/]*/ | " + json_rule({"type": "null"}), r"\/"),
    ],
)
def test_no_spelling_gets_past_a_grammar(can_write, rule, text):
    assert not can_write(rule, text)


@pytest.mark.parametrize("drafting", [{}, {"speculative_algorithm": "NGRAM"}])
@pytest.mark.parametrize(
    ("schema", "rest", "text"),
    [
        (STRING, [(r"\/", r"\n"), "Ost", "\\", ("/", "t"), '1"'], "München/Ost/1"),
        (STRING | {"pattern": "^[^<>]*$"}, [" \\", ("ud", "n"), "83d", r"\ude", "42", '!"'], "München 🙂!"),
    ],
)
def test_a_models_escapes_are_kept_with_drafts_and_after_a_failover(tmp_path, drafting, schema, rest, text):
    pieces = ['"M', r"\u", "00", ("fc", "1f"), "nchen", *rest]
    folder = save_reciter(tmp_path, [["Go", *pieces]])
    tokenizer, shard = Tokenizer.from_file(str(folder / "tokenizer.json")), LocalShard(folder, **drafting)
    wanted = [tokenizer.token_to_id(piece if isinstance(piece, str) else piece[0]) for piece in [*pieces, EOS]]
    prompt = [tokenizer.token_to_id("Go"), *wanted, tokenizer.token_to_id("Go")]  # which the drafts are taken from
    held = {"grammar": f"start: {json_rule(schema)}", "stop_token_ids": wanted[-1:]}
    whole, resumed = shard.run(request(prompt, 20, **held), request(prompt, 20, wanted[:9], **held))
    assert json.loads(tokenizer.decode(whole.tokens)) == text
    assert (resumed.tokens, resumed.finish.reason) == (wanted[9:], FINISH_REASON_STOP)
    assert sum(whole.accepted) >= 6 * bool(drafting)
