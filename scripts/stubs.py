"""Writes the Python stubs of the protos, or with --check says whether the committed ones are current."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROTOS = Path(__file__).resolve().parents[1] / "protos"


def generate(target: Path) -> None:
    sources = sorted(PROTOS.glob("shoal/v1/*.proto"))
    services = [source for source in sources if "\nservice " in source.read_text()]
    # protoc finds the mypy plug-ins on PATH.
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for outputs, files in (("python", "mypy"), sources), (("grpc_python", "mypy_grpc"), services):
        flags = [f"--{output}_out={'quiet:' * output.startswith('mypy')}{target}" for output in outputs]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", *flags, *files], check=True, env=env)


def stubs(root: Path) -> dict[str, str]:
    return {path.name: path.read_text() for path in root.glob("shoal/v1/*_pb2*")}


def check() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        fresh, committed = stubs(Path(scratch)), stubs(PROTOS)
    if stale := sorted(name for name in fresh | committed if fresh.get(name) != committed.get(name)):
        sys.exit(f"These stubs do not match the protos: {', '.join(stale)}. Run `make stubs`.")
    print(f"{len(fresh)} stubs match the protos.")


if __name__ == "__main__":
    check() if "--check" in sys.argv else generate(PROTOS)
