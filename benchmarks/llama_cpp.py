"""llama.cpp's server, the peer on the CPU: its build, its files and its launch."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.servers import running
from tests.support.servers import free_port

SOURCE = Path(".tools/llama.cpp")
PROGRAMS = SOURCE / "build/bin"


def build() -> str:
    """Returns the version. Only the first call compiles."""
    subprocess.run(["scripts/llama_cpp.sh"], check=True)
    return f"from llama-cpp-python {(SOURCE / 'built').read_text().strip()}"


def converted(checkpoint: Path, file_type: str, cache: Path) -> Path:
    """The GGUF file, as llama.cpp's own tools write it by default."""
    path, draft = cache / f"{file_type}.gguf", cache / "draft.gguf"
    if not path.exists():
        if file_type == "BF16":
            command = [
                sys.executable,
                SOURCE / "convert_hf_to_gguf.py",
                checkpoint,
                "--outtype=bf16",
                f"--outfile={draft}",
            ]
        else:
            command = [PROGRAMS / "llama-quantize", converted(checkpoint, "BF16", cache), draft, file_type]
        subprocess.run(command, check=True)
        draft.replace(path)
    return path


@contextmanager
def serving(model: Path, streams: int, tokens_each: int, threads: int, log: Path) -> Iterator[str]:
    """Yields its URL. It has a slot for each stream, and spends no time on saving prompts that never come again."""
    port = free_port()
    flags = {"model": model, "port": port, "parallel": streams, "ctx-size": streams * tokens_each}
    flags |= {"threads": threads, "cache-ram": 0}
    words = (word for name, value in flags.items() for word in (f"--{name}", str(value)))
    with running("llama-server", [str(PROGRAMS / "llama-server"), *words], port, log):
        yield f"http://127.0.0.1:{port}"
