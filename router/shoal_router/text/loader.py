"""Makes a `Tokenizer` of a checkpoint's files, by running `resolve.py` on them. The event loop stays free."""

import asyncio
import codecs
import json
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import grpc

from shoal.client import ShoalError
from shoal_router.text.tokenizer import Tokenizer

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
RESOLVE_TIMEOUT_S = 120

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class TokenizerError(Exception):
    """A model's files do not make a tokenizer."""


class TokenizerLoader:
    """Loads one tokenizer at a time."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None

    async def warm_up(self) -> asyncio.subprocess.Process:
        """Importing transformers takes seconds, which can pass while the shard is still loading."""
        if self._process is None or self._process.returncode is not None:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", Path(__file__).with_name("resolve.py")),
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
            )
        return self._process

    async def load(
        self, files: Mapping[str, bytes], model_path: str, templates: Mapping[str, str] | None = None
    ) -> Tokenizer:
        """Takes the files by name, and templates to use in place of theirs. Raises TokenizerError or ShoalError."""
        # transformers corrects some tokenizers by their hub name, so the folder is given that name.
        folder = model_path if _HUB_NAME.fullmatch(model_path) else "model"
        try:
            if not any(name in files for name in VOCABULARY_FILES):
                raise TokenizerError(f"the model has no tokenizer (none of {', '.join(VOCABULARY_FILES)})")
            with tempfile.TemporaryDirectory(prefix="shoal-tokenizer-") as scratch:
                await asyncio.to_thread(_write_files, Path(scratch, folder), files)
                resolved = await self._resolve(scratch, folder)
        finally:
            await self.close()
        override = {"chat_templates": templates} if templates else {}
        return await asyncio.to_thread(lambda: Tokenizer(**json.loads(resolved) | override))

    async def close(self) -> None:
        process, self._process = self._process, None
        if process and process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    async def _resolve(self, scratch: str, folder: str) -> bytes:
        process = await self.warm_up()
        try:
            async with asyncio.timeout(RESOLVE_TIMEOUT_S):
                output, errors = await process.communicate(json.dumps([scratch, folder]).encode())
        except TimeoutError:
            raise _try_again(f"did not load within {RESOLVE_TIMEOUT_S} s") from None
        if process.returncode and process.returncode < 0:
            raise _try_again(f"was being loaded by a process that signal {-process.returncode} killed")
        if process.returncode:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {process.returncode}"
            raise TokenizerError(f"the model's tokenizer files could not be read ({cause})")
        return output.splitlines()[-1]


def _try_again(what: str) -> ShoalError:
    """The machine is at fault and not the files, so the shard is turned away for now, and its link tries again."""
    return ShoalError(grpc.StatusCode.FAILED_PRECONDITION, f"the model's tokenizer {what}")


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise TokenizerError(f"the model's file {name!r} lies outside its folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.removeprefix(codecs.BOM_UTF8))
