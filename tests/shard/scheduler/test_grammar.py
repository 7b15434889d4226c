"""Grammars on a shard, with a model that has no idea of them."""

import json
import re

import grpc
import jsonschema
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from shoal.v1.common_pb2 import FINISH_REASON_STOP
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.models import EOS_ID

PROMPT = random_prompt(9)
WORDS = LLMatcher.grammar_from_regex("([a-f]{2,5}-){6}[0-9]")
SHORT_TEXT = {"type": "string", "maxLength": 6}
SMALL_NUMBER = {"type": "integer", "minimum": -5, "maximum": 300}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


SCHEMAS = [
    closed(name=SHORT_TEXT, age=SMALL_NUMBER),
    {"type": "array", "items": {"enum": ["red", "grün", "青", 3, None]}, "minItems": 1, "maxItems": 4},
    closed(inner=closed(ok={"type": "boolean"}, tags={"type": "array", "items": SHORT_TEXT, "maxItems": 2})),
    {"anyOf": [SMALL_NUMBER, {"type": "null"}, closed(kind={"const": "x"})]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    closed(day={"type": "string", "format": "date"}),
    {"$defs": {"point": closed(x=SMALL_NUMBER)}} | closed(a={"$ref": "#/$defs/point"}, b={"$ref": "#/$defs/point"}),
    {"type": "array", "prefixItems": [SMALL_NUMBER, SHORT_TEXT], "items": False, "minItems": 2},
]


@pytest.fixture(scope="module")
def shard(small_model):
    return LocalShard(small_model("llama"), max_running_requests=32)


@pytest.fixture(scope="module")
def text_of(small_model):
    return Tokenizer.from_file(str(small_model("llama") / "tokenizer.json")).decode


def constrained(grammar, seed=0, output_ids=()):
    return request(PROMPT, 200, output_ids, grammar=grammar, stop_token_ids=[EOS_ID], temperature=3, seed=seed)


def test_200_samples_over_varied_schemas_all_validate(shard, text_of):
    schemas = SCHEMAS * 25
    grammars = [LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False}) for schema in schemas]
    answers = shard.run(*(constrained(grammar, seed) for seed, grammar in enumerate(grammars)))
    for schema, answer in zip(schemas, answers, strict=True):
        assert answer.finish.reason == FINISH_REASON_STOP
        jsonschema.validate(json.loads(text_of(answer.tokens)), schema)
    assert len({tuple(answer.tokens) for answer in answers}) > 120


def test_a_constrained_request_carries_on_from_its_output_and_leaves_its_neighbour_alone(shard, text_of):
    free = request(PROMPT, 30, temperature=1)
    (alone,), (whole, neighbour) = shard.run(free), shard.run(constrained(WORDS), free)
    assert re.fullmatch("([a-f]{2,5}-){6}[0-9]", text_of(whole.tokens))
    assert neighbour.tokens == alone.tokens
    assert shard.run(constrained(WORDS, output_ids=whole.tokens[:9]))[0].tokens == whole.tokens[9:]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (constrained("start: /(/"), "regex"),
        (constrained("start: missing"), "missing"),
        (constrained(WORDS, 0, [3]), "token"),
    ],
)
def test_a_bad_grammar_is_refused_with_the_reason(shard, message, reason):
    refused, neighbour = shard.run(message, request(PROMPT, 3))
    assert refused.finish.error_code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    assert reason in refused.finish.error_message
    assert len(neighbour.tokens) == 3


def test_the_deepest_grammar_that_the_limit_allows_does_not_overflow_a_stack(shard, text_of):
    def chain(rules):
        return "start: T0\n" + "".join(f"T{rule}:T{rule + 1}\n" for rule in range(rules)) + f'T{rules}: "a"'

    deep, too_long = shard.run(constrained(chain(20_000)), constrained(chain(21_000)))
    assert text_of(deep.tokens) == "a"
    assert "the limit is 262144" in too_long.finish.error_message


def test_a_grammar_that_fails_midway_is_an_error_and_not_a_stop(shard):
    request_id = shard.submit(constrained(WORDS))
    while not shard.answers[request_id].tokens:
        shard.step()
    (running,) = shard.leader.scheduler.running
    running.constraint.matcher.consume_token(3)  # As at a parser's limit, it now allows only the end of sequence.
    shard.run()
    assert "grammar cannot be continued" in shard.answers[request_id].finish.error_message
    assert EOS_ID not in shard.answers[request_id].tokens


def test_a_request_cancelled_while_its_grammar_compiles_leaves_nothing_behind(shard):
    request_id = shard.submit(constrained(WORDS))
    shard.cancel(request_id)
    assert not shard.leader.busy
    shard.run(constrained(WORDS))
    assert shard.answers[request_id].cached_tokens is None


@pytest.mark.parametrize("drafting", [{}, {"speculative_algorithm": "NGRAM"}])
def test_a_grammar_past_the_limits_is_an_error_that_says_so_and_harms_no_other_request(small_model, drafting):
    shard = LocalShard(small_model("llama"), **drafting)
    grammar = LLMatcher.grammar_from_regex(r"((\w+\s?){1,30}\s?){1,30}#")  # A small vocabulary needs the nesting.
    end_id = Tokenizer.from_file(str(small_model("llama") / "tokenizer.json")).token_to_id("#")

    def words(new_tokens):
        return request(PROMPT, new_tokens, grammar=grammar, stop_token_ids=[EOS_ID], logit_bias={end_id: -100})

    (short,), (failed,), (again,) = shard.run(words(3)), shard.run(words(200)), shard.run(words(3))
    assert shard.run(words(200))[0].tokens == failed.tokens
    assert "llguidance's limit" in failed.finish.error_message
    assert EOS_ID not in failed.tokens
    assert again.tokens == short.tokens == failed.tokens[:3]
