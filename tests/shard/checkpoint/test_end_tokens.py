import json
import shutil

import pytest
from transformers import AutoTokenizer

from shoal_shard.checkpoint.end_tokens import end_token_ids
from shoal_shard.models.registry import read_config
from tests.support.checkpoints import write_config
from tests.support.engine import LocalShard, request
from tests.support.models import EOS_ID
from tests.support.reciter import save_reciter

START = "<|im_start|>"
LISTED = {"added_tokens_decoder": {"1": {"content": START, "special": True}}}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": START}},
        {"tokenizer_config.json": {"eos_token": {"__type": "AddedToken", "content": START}}},
        {"tokenizer_config.json": {"eos_token": "<|endoftext|>"}, "special_tokens_map.json": {"eos_token": START}},
        {"tokenizer_config.json": LISTED | {"eos_token": START}, "special_tokens_map.json": {"eos_token": "a"}},
    ],
)
def test_the_tokenizers_own_end_is_the_one_that_transformers_finds(small_model, tmp_path, files):
    folder = shutil.copytree(small_model("llama"), tmp_path / "model")
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    assert end_token_ids(folder, read_config(folder)) == (EOS_ID, AutoTokenizer.from_pretrained(folder).eos_token_id)


@pytest.mark.parametrize(
    ("text", "more"), [(f'{{"eot_token": "{START}"}}', (1,)), ("{", ()), ("[1]", ()), ('{"eos_token": [3]}', ())]
)
def test_an_end_of_turn_counts_too_and_a_broken_file_stops_no_shard(small_model, tmp_path, text, more):
    folder = shutil.copytree(small_model("llama"), tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(text, encoding="utf-16")
    assert end_token_ids(folder, read_config(folder)) == (EOS_ID, *more)


def test_a_shard_offers_that_end_and_lets_a_grammar_stop_at_it(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_reciter(tmp_path, [["Go", "Hello"]]))
    write_config(tmp_path, tmp_path, eos_token_id=0)
    (tmp_path / "generation_config.json").unlink()
    shard = LocalShard(tmp_path)
    ending = {"grammar": "start: /[A-Za-z]+/", "stop_token_ids": shard.engine.info.eos_token_ids}
    (answer,) = shard.run(request(tokenizer.encode("Go"), 9, **ending))
    assert answer.tokens == tokenizer.encode("Hello<|im_end|>")
