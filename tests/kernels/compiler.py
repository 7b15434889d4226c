"""Runs a module that compiles kernels. It changes Triton for good, so it needs a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path


def run_compiler(module, *arguments, optimized=True):
    settings = {"TRITON_DISABLE_LINE_INFO": "1"}
    result = subprocess.run(
        [sys.executable, "-m", f"tests.kernels.{module}", *map(str, arguments)],
        env=os.environ | settings | ({} if optimized else {"DISABLE_PTXAS_OPT": "1"}),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])
