import os
import re
import socket
import subprocess
import sys

import pytest

from shoal_cli.main import main
from shoal_shard.preflight.report import redact
from tests.support.checkpoints import CONFIGS


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("HTTPS_PROXY=http://me:p@ss@proxy:3128/", "HTTPS_PROXY=http://<redacted>@proxy:3128/"),
        ("https_proxy=me:pass@proxy:3128", "https_proxy=<redacted>@proxy:3128"),
        ("see https://hub/x?token=abc&sig=1 now", "see https://hub/x?<redacted> now"),
        ("sent hf_" + "aB3" * 10, "sent <redacted>"),
        ("/models/opensesame/1", "/models/<redacted>/1"),
        ("SHOAL_MAX_TOTAL_TOKENS=1000000 on cuda:0", "SHOAL_MAX_TOTAL_TOKENS=1000000 on cuda:0"),
    ],
)
def test_secrets_are_hidden_wherever_they_appear(text, shown):
    assert redact(text, {"MY_API_KEY": "opensesame", "USE_AUTH": "1", "SHOAL_MAX_TOTAL_TOKENS": "1000000"}) == shown


def test_a_router_install_gets_its_ports_checked_and_a_report_without_secrets():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "psutil", "pynvml", "safetensors", "triton"]))
from shoal_cli.main import main
sys.exit(main())
"""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, "-c", script, "doctor", "--port", str(port), "--grpc-port", "0"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_TOKEN": "tiny"})
    assert done.returncode == 1 and done.stderr == ""
    assert f"--port {port} cannot be bound on 127.0.0.1: Address already in use." in done.stdout
    assert "can run a router but no shard" in done.stdout
    assert "HF_TOKEN=<redacted>" in done.stdout and "tiny" not in done.stdout


@pytest.mark.slow
def test_real_ranks_check_an_all_reduce(capsys):
    flags = ["--tp", "2", "--device", "cpu", "--port", "0", "--grpc-port", "0", "--free-memory", "8g"]
    assert main(["doctor", "--model-path", str(CONFIGS / "qwen3-0.6b"), *flags]) == 0
    output = capsys.readouterr().out
    assert re.search(r"ok +All-reduce: 4.0 MiB over 2 ranks took [\d.]+ ms by gloo, and the sum was right", output)
    assert re.search(r"ok +Memory: .*The KV pool holds", output)
