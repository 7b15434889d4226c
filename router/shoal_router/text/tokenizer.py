"""A model's tokenizer: text to token ids, and each token id to the bytes that it stands for."""

import asyncio
import codecs
import json
import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import tokenizers

from shoal_router.text.chat_template import ChatTemplate

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
RESOLVE_TIMEOUT_S = 120

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Byte-level vocabularies spell a printable byte as itself, and the other bytes, in order, from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenizerError(Exception):
    """A model's files do not make a tokenizer."""


class Pieces(dict[int, bytes]):
    """The bytes that each token adds in the middle of a text, worked out the first time that it is seen."""

    def __init__(self, pipeline: tokenizers.Tokenizer, hidden: Sequence[int] = ()) -> None:
        super().__init__(dict.fromkeys(hidden, b""))
        self._pipeline = pipeline

    def __missing__(self, token_id: int) -> bytes:
        token = self._pipeline.id_to_token(token_id)
        # Many models have more embedding rows than their tokenizer has tokens.
        piece = self[token_id] = b"" if token is None else self._spell(token)
        return piece

    def _spell(self, token: str) -> bytes:
        decoder = self._pipeline.decoder
        # Decoders treat the start of a text specially, so the token is put after another.
        text: str = decoder.decode(["a", token])[1:] if decoder else f" {token}"
        if "\ufffd" in text:  # A part of a character, which the decoder cannot return as text.
            if fallback := _FALLBACK_BYTE.fullmatch(token):
                return bytes.fromhex(fallback[1])
            if all(letter in _BYTE_OF_LETTER for letter in token):
                return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        return text.encode()


class Tokenizer:
    def __init__(self, pipeline: str, special_tokens: Mapping[str, str], chat_templates: Mapping[str, str]) -> None:
        self._pipeline = tokenizers.Tokenizer.from_str(pipeline)
        self._pipeline.no_truncation()
        self._pipeline.no_padding()
        self._bos_token = special_tokens.get("bos_token")
        source = chat_templates.get("default")
        self.chat_template = ChatTemplate(source, special_tokens) if source else None
        special_ids = [id_ for id_, token in self._pipeline.get_added_tokens_decoder().items() if token.special]
        self.pieces = Pieces(self._pipeline)
        self.visible_pieces = Pieces(self._pipeline, hidden=special_ids)
        # SentencePiece puts a space before a text when encoding, and takes it off again when decoding.
        decoder = self._pipeline.decoder
        self.drops_first_space: bool = decoder is None or decoder.decode(["▁a"]) == "a"

    @classmethod
    async def load(cls, files: Mapping[str, bytes], model_path: str) -> Self:
        """Takes a checkpoint's files by name, and leaves the event loop free. Raises TokenizerError."""
        if not any(name in files for name in VOCABULARY_FILES):
            raise TokenizerError(f"the model has no tokenizer (none of {', '.join(VOCABULARY_FILES)})")
        # transformers corrects some tokenizers by their hub name, so the folder is given that name.
        folder = model_path if _HUB_NAME.fullmatch(model_path) else "model"
        with tempfile.TemporaryDirectory(prefix="shoal-tokenizer-") as scratch:
            await asyncio.to_thread(_write_files, Path(scratch, folder), files)
            resolved = await _resolve(scratch, folder)
        return await asyncio.to_thread(lambda: cls(**json.loads(resolved)))

    def encode_prompt(self, prompt: str) -> list[int]:
        token_ids = self._encode(prompt, add_special_tokens=True)
        # A prompt that its sender has already templated brings its own BOS.
        if self._bos_token and prompt.startswith(self._bos_token) and token_ids[:1] == token_ids[1:2]:
            return self.encode_rendered(prompt)
        return token_ids

    def encode_rendered(self, text: str) -> list[int]:
        """For a chat template's output, which already has its special tokens."""
        return self._encode(text, add_special_tokens=False)

    def token_text(self, token_id: int) -> str:
        return self.pieces[token_id].decode(errors="replace")

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL and computes no offsets.
        token_ids: list[int] = self._pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return token_ids


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise TokenizerError(f"the model's file {name!r} lies outside its folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.removeprefix(codecs.BOM_UTF8))


async def _resolve(scratch: str, folder: str) -> bytes:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", Path(__file__).with_name("resolve.py"), folder),
        cwd=scratch,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(), RESOLVE_TIMEOUT_S)
    except TimeoutError:
        raise TokenizerError(f"the model's tokenizer did not load within {RESOLVE_TIMEOUT_S} s") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        raise TokenizerError(f"the model's tokenizer files could not be read ({cause})")
    return output.splitlines()[-1]
