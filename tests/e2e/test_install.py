"""What a user gets from `pip install`: the built wheel, and not this checkout."""

import email
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("protos/shoal", "router/shoal_router", "shard/shoal_shard", "kernels/shoal_kernels", "cli/shoal_cli")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked. It is built from the source archive, so a file missing from either one shows."""
    scratch = tmp_path_factory.mktemp("install")
    build = [sys.executable, "-m", "hatchling", "build", "--directory", scratch, "--target"]
    subprocess.run([*build, "sdist"], cwd=ROOT, check=True)
    (archive,) = scratch.glob("*.tar.gz")
    subprocess.run(["tar", "-xzf", archive], cwd=scratch, check=True)
    subprocess.run([*build, "wheel"], cwd=scratch / archive.name.removesuffix(".tar.gz"), check=True)
    (wheel,) = scratch.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as contents:
        contents.extractall(scratch / "site")
    return scratch / "site"


def requirements(site, extra):
    (metadata,) = site.glob("*.dist-info/METADATA")
    needs = map(Requirement, email.message_from_string(metadata.read_text()).get_all("Requires-Dist"))
    environment = {"extra": extra, "sys_platform": "linux"}
    return {
        canonicalize_name(need.name): need for need in needs if not need.marker or need.marker.evaluate(environment)
    }


def files_under(folder, base):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(base).as_posix() for path in paths}


def test_the_wheel_holds_the_packages_with_their_types_and_protos_and_nothing_else(site):
    shipped = {name for name in files_under(site, site) if ".dist-info/" not in name}
    sources = {name for package in PACKAGES for name in files_under(ROOT / package, (ROOT / package).parent)}
    assert shipped == {name for name in sources if name.endswith((".py", ".pyi", ".proto", "/py.typed"))}
    assert {f"{Path(package).name}/py.typed" for package in PACKAGES} <= shipped
    endings = ".proto", "_pb2.py", "_pb2.pyi", "_pb2_grpc.py", "_pb2_grpc.pyi"
    assert {f"shoal/v1/{service}{ending}" for service in ("inference", "shard") for ending in endings} <= shipped


@pytest.mark.parametrize(
    ("extra", "expected"),
    [("", set()), ("shard", {"torch", "triton"}), ("gpu", {"torch", "triton", "flashinfer-python"})],
)
def test_each_extra_brings_only_the_heavy_packages_that_it_needs(site, extra, expected):
    assert requirements(site, extra).keys() & {"torch", "triton", "flashinfer-python"} == expected


def test_the_constraints_are_plain_versions_that_cover_every_requirement(site):
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[0-9a-z.]+", line)] == []
    pins = dict(line.split("==") for line in lines)
    for name, need in (requirements(site, "dev") | requirements(site, "gpu")).items():
        assert name in pins and pins[name] in need.specifier, f"No pin fits {need}. Run `make constraints`."
