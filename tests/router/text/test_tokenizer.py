import asyncio
import codecs
import io
import json

import pytest
import sentencepiece

from shoal.limits import InvalidRequest
from shoal_router.text.chat_template import ChatTemplate
from shoal_router.text.detokenizer import detokenize
from shoal_router.text.loader import TokenizerError, TokenizerLoader
from shoal_shard.checkpoint.locate import text_files
from tests.router import checkpoints
from tests.support.fake_shard import model_files

pytestmark = pytest.mark.slow

PROMPTS = [
    "The capital of France is",
    "  two spaces",
    "12345 + 6.78",
    "naïve 日本語 🙂\n\n\tx\0",
    "a</s>b<|im_end|> c",
    "",
]
CHAT = [
    {"role": "system", "content": " Be <brief> & kind "},
    {"role": "user", "content": "Hello 🙂 2024", "name": "Zoë <z>"},
]


def smollm2():
    from huggingface_hub import snapshot_download

    return model_files(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt"]))


def sentencepiece_with_template_file():
    files = checkpoints.files_of(checkpoints.sentencepiece(), tokenizer_class="LlamaTokenizer", chat_template="stale")
    return files | {"chat_template.jinja": checkpoints.TEMPLATE.encode()}


def byte_level_with_named_templates():
    templates = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": checkpoints.TEMPLATE}]
    bos = {"__type": "AddedToken", "content": "<s>", "special": True}
    return checkpoints.files_of(checkpoints.byte_level(), chat_template=templates, bos_token=bos)


def only_sentencepieces_own_file():
    model, sizes = io.BytesIO(), {"vocab_size": 320, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(checkpoints.CORPUS), model_writer=model, **sizes)
    files = sentencepiece_with_template_file() | {"tokenizer.model": model.getvalue()}
    del files["tokenizer.json"]
    return files


@pytest.fixture(
    scope="module",
    params=[smollm2, sentencepiece_with_template_file, byte_level_with_named_templates, only_sentencepieces_own_file],
)
def pair(request, tmp_path_factory):
    """Ours, from the files as Windows would save them, and transformers', from the clean ones."""
    from transformers import AutoTokenizer

    files, folder = request.param(), tmp_path_factory.mktemp("model")
    for name, content in files.items():
        (folder / name).write_bytes(content)
    windows = {name: codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n") for name, content in files.items()}
    windows |= {name: content for name, content in files.items() if name.endswith(".model")}
    return asyncio.run(TokenizerLoader().load(windows, "some/model")), AutoTokenizer.from_pretrained(folder)


def test_prompts_and_their_text_equal_transformers(pair):
    ours, theirs = pair
    for prompt in PROMPTS:
        token_ids = theirs.encode(prompt)
        assert ours.encode_prompt(prompt) == token_ids
        for show in True, False:
            assert detokenize(ours, token_ids, show) == theirs.decode(token_ids, skip_special_tokens=not show)


def test_chats_equal_transformers(pair):
    ours, theirs = pair
    rendered = ours.chat_template.render(CHAT)
    assert rendered == theirs.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert ours.encode_rendered(rendered) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


def test_a_file_cannot_be_written_outside_the_scratch_folder():
    with pytest.raises(TokenizerError, match="outside its folder"):
        asyncio.run(TokenizerLoader().load({"tokenizer.json": b"{}", "../stray.json": b"{}"}, "model"))


def test_a_corrupt_tokenizer_is_reported_with_its_cause():
    files = {"config.json": b'{"model_type": "llama"}', "tokenizer.json": b"version https://git-lfs"}
    with pytest.raises(TokenizerError, match=r"could not be read \(tokenizer.json: .*line 1"):
        asyncio.run(TokenizerLoader().load(files, "model"))


def test_a_named_template_travels_from_a_folder_saved_as_utf16(tmp_path):
    from transformers import AutoTokenizer

    for name, content in byte_level_with_named_templates().items():
        (tmp_path / name).write_bytes(content)
    theirs, tools = AutoTokenizer.from_pretrained(tmp_path), [{"name": "é"}]
    theirs.chat_template["tool_use"] = "Tools: {{ tools | tojson }}" + checkpoints.TEMPLATE
    theirs.save_pretrained(tmp_path)
    for path in [*tmp_path.glob("*.json"), *tmp_path.rglob("*.jinja")]:
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-16")
    ours = asyncio.run(TokenizerLoader().load(text_files(tmp_path), "model"))
    for template, offered in (ours.tool_template, tools), (ours.chat_template, None):
        wanted = theirs.apply_chat_template(CHAT, offered, add_generation_prompt=True, tokenize=False)
        assert template.render(CHAT, offered) == wanted


def test_a_config_that_only_transformers_minds_does_not_cost_the_tokenizer():
    library, config = checkpoints.byte_level(), {"model_type": "llama", "hidden_size": 64.0, "mlp_bias": None}
    files = checkpoints.files_of(library) | {"config.json": json.dumps(config).encode()}
    assert asyncio.run(TokenizerLoader().load(files, "model")).encode_prompt("Hello") == library.encode("Hello").ids


@pytest.mark.parametrize(("installed", "cause"), [(True, "is truncated"), (False, "needs sentencepiece")])
def test_a_sentencepiece_file_that_cannot_be_read_is_not_blamed_on_tiktoken(tmp_path, monkeypatch, installed, cause):
    files = only_sentencepieces_own_file()
    if installed:
        files["tokenizer.model"] = files["tokenizer.model"][:999]
    else:
        (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['sentencepiece'] = None")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(TokenizerError, match=f"tokenizer.model {cause}"):
        asyncio.run(TokenizerLoader().load(files, "model"))


@pytest.mark.parametrize("source", ["{% if %}", "{{ messages.append(1) }}", "{{ messages[0].content + 1 }}"])
def test_a_failing_template_refuses_the_messages(source):
    with pytest.raises(InvalidRequest, match="messages could not be rendered"):
        ChatTemplate(source, {}).render(CHAT)
