"""Reads what --chat-template names: a template, or any of the files and folders that checkpoints keep one in."""

import json
from pathlib import Path
from typing import Any

from shoal_router.text.chat_template import ChatTemplate

# In the order that transformers prefers them.
_FILES_OF_A_FOLDER = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def read_templates(given: str) -> dict[str, str]:
    """The source of each template, by name. Raises OSError or ValueError."""
    if "{{" in given or "{%" in given:
        templates = _parse(given, is_json=False)
    else:
        path = Path(given).expanduser()
        templates = _read_folder(path) if path.is_dir() else _read_file(path)
    if "default" not in templates:
        raise ValueError(f"none of its templates ({', '.join(templates)}) is named default")
    for name in templates.keys() & {"default", "tool_use"}:
        ChatTemplate(templates[name], {}).check()
    return templates


def _read_folder(folder: Path) -> dict[str, str]:
    path = next((folder / name for name in _FILES_OF_A_FOLDER if (folder / name).is_file()), None)
    if path is None:
        raise ValueError(f"the folder has none of {', '.join(_FILES_OF_A_FOLDER)}")
    additional = (folder / "additional_chat_templates").glob("*.jinja")
    return _read_file(path) | {each.stem: each.read_text("utf-8-sig") for each in additional}


def _read_file(path: Path) -> dict[str, str]:
    return _parse(path.read_text("utf-8-sig"), is_json=path.suffix.lower() == ".json")


def _parse(text: str, is_json: bool) -> dict[str, str]:
    """JSON that holds a template is valid Jinja too, and would be rendered into the prompt, quotes and all."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if is_json or text.lstrip().removeprefix("{").lstrip().startswith('"chat_template"'):
            raise ValueError(f"it is not valid JSON: {error}") from None
        return {"default": text}
    return _by_name(value.get("chat_template") if isinstance(value, dict) else value)


def _by_name(value: Any) -> dict[str, str]:
    if isinstance(value, str):
        return {"default": value}
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        value = {str(each.get("name")): each.get("template") for each in value}
    if isinstance(value, dict) and all(isinstance(source, str) for source in value.values()):
        return value
    raise ValueError('it is JSON without a template under "chat_template"')
