"""The examples of docs/guide.md, run as they are written but for the ports."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import PATIENCE_S, Server

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/guide.md").read_text()


def run_python(*arguments, cwd):
    command = sys.executable, *arguments
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True, timeout=PATIENCE_S).stdout


@pytest.mark.slow
def test_each_python_example_prints_an_answer(tmp_path):
    with_openai, with_client, with_stubs = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    protoc = re.search(r"^python (-m grpc_tools\.protoc .*)", GUIDE.replace("\\\n", ""), re.MULTILINE)[1]
    (tmp_path / "protos").symlink_to(ROOT / "protos")
    (tmp_path / "stubs").mkdir()
    run_python(*shlex.split(protoc), cwd=tmp_path)
    # This makes the new stubs win over the installed package, as they would where Shoal is not installed.
    (tmp_path / "stubs/shoal/__init__.py").touch()

    with Server("HuggingFaceTB/SmolLM2-135M-Instruct", "--context-length", 256) as server:
        for example, folder in (with_openai, tmp_path), (with_client, tmp_path), (with_stubs, tmp_path / "stubs"):
            code = example.replace("http://localhost:30000", server.url).replace("localhost:50051", server.address)
            assert run_python("-c", code, cwd=folder).strip()
