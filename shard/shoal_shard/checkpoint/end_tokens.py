"""The tokens that end an output. Many fine-tuned models name the end of a turn only in their tokenizer's config."""

import json
from pathlib import Path
from typing import Any

from shoal_shard.checkpoint.config import ModelConfig


def end_token_ids(folder: Path, config: ModelConfig) -> tuple[int, ...]:
    try:
        named = _named_by_tokenizer(folder)
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        named = []  # Token ids can be served without a tokenizer, and routers report what is wrong with its files.
    return tuple(dict.fromkeys([*config.eos_token_ids, *(each for each in named if 0 <= each < config.vocab_size)]))


def _named_by_tokenizer(folder: Path) -> list[int]:
    settings = _read(folder / "tokenizer_config.json")
    listed = settings.get("added_tokens_decoder")
    if listed is None:  # Only then does transformers read the older file.
        settings |= _read(folder / "special_tokens_map.json")
    tokens = [settings[key] for key in ("eos_token", "eot_token") if settings.get(key)]
    names = [token["content"] if isinstance(token, dict) else token for token in tokens]
    ids = _read(folder / "added_tokens.json") | {token["content"]: id_ for id_, token in (listed or {}).items()}
    if not ids.keys() >= set(names):  # This file is large.
        ids |= {token["content"]: token["id"] for token in _read(folder / "tokenizer.json").get("added_tokens", ())}
    return [int(ids[name]) for name in names if name in ids]


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
