"""Whatever --chat-template is given, the prompt is the template's and never the file's."""

import json

import pytest
import transformers

from shoal_router.settings import RouterSettings
from tests.router import checkpoints

PLAIN = '{% for message in messages %}{{ message["content"] + "\\n" }}é\n{% endfor %}'
NAMED = {"default": PLAIN, "tool_use": "{{ tools }}" + PLAIN}


def read(given):
    return RouterSettings(("a:1",), chat_template=str(given)).read_chat_template()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", PLAIN),
        ("chat_template.json", json.dumps({"chat_template": PLAIN}, indent=2)),
        ("chat_template.json.txt", json.dumps({"chat_template": PLAIN})),
        ("copied from a config.jinja", json.dumps(PLAIN)),
    ],
)
def test_a_file_gives_its_template(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert read(tmp_path / name) == read(text) == {"default": PLAIN}


@pytest.mark.parametrize("as_jinja", [True, False])
def test_what_transformers_saves_gives_every_named_template(tmp_path, as_jinja):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=checkpoints.byte_level(), chat_template=NAMED)
    tokenizer.save_pretrained(tmp_path, save_jinja_files=as_jinja)
    assert read(tmp_path) == NAMED
    assert as_jinja or read(tmp_path / "tokenizer_config.json") == NAMED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", json.dumps({"chat_template": PLAIN})[:-1], "not valid JSON: .* line 1"),
        ("a.txt", json.dumps({"chat_template": PLAIN})[:-1] + ",}", "not valid JSON"),
        ("a.json", '{"name": "sglang", "user": "messages", "sep_style": "CHATML"}', 'without a template under "chat_'),
        ("a.json", '{"chat_template": [{"name": "rag", "template": "{{ messages }}"}]}', r"\(rag\) is named default"),
        ("a.json", json.dumps({"chat_template": NAMED | {"tool_use": "{% if %}"}}), "line 1"),
    ],
)
def test_a_file_without_a_usable_template_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"^--chat-template .*{message}"):
        read(tmp_path / name)
    with pytest.raises(ValueError, match="the folder has none of chat_template"):
        read(tmp_path)
