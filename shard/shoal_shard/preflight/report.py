"""A description of this machine that is safe to paste into a bug report."""

import os
import platform
import re
from collections.abc import Iterator, Mapping

import shoal
from shoal_shard.config.sizes import show_bytes
from shoal_shard.host.stored import package_version
from shoal_shard.preflight.facts import HostFacts

_PACKAGES = ("torch", "triton", "flashinfer-python", "nvidia-ml-py", "transformers", "grpcio", "protobuf", "numpy")
_RELEVANT = re.compile(
    r"(SHOAL|CUDA|NVIDIA|NCCL|GLOO|TORCH|PYTORCH|TRITON|FLASHINFER|HF|HUGGING|GRPC|G?OMP)_.*|.*_PROXY"
    r"|CC|LD_LIBRARY_PATH|LD_PRELOAD|XDG_CACHE_HOME",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(r"TOKEN(?!S|IZER)|KEY|SECRET|PASSW|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
_HIDDEN = "<redacted>"
_SECRET_TEXT = (
    re.compile(r"(?<=://)\S+(?=@)"),  # a URL's user and password
    re.compile(r"(?<![^\s=])[^\s:=/]+:(?!//)\S+(?=@)"),  # the same without a scheme, as proxies are often given
    re.compile(r"(?<=\S\?)[^\s]+"),  # a URL's query
    re.compile(r"\b(hf_|sk-|ghp_)[A-Za-z0-9-]{16,}[\w-]*"),
)


def redact(text: str, environment: Mapping[str, str]) -> str:
    """Hides the values of secret variables wherever they appear, and whatever looks like a secret."""
    # A value as short as "1" is a switch, and hiding it everywhere would only garble the text.
    secrets = [value for name, value in environment.items() if _SECRET_NAME.search(name) and len(value) >= 6]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    for pattern in _SECRET_TEXT:
        text = pattern.sub(_HIDDEN, text)
    return text


def describe_environment(facts: HostFacts, environment: Mapping[str, str]) -> Iterator[str]:
    """Lines that must still pass through `redact`."""
    yield f"shoal {shoal.__version__}, Python {facts.python}, {platform.platform()}, {os.cpu_count()} CPUs"
    yield ", ".join(f"{package} {package_version(package) or 'not installed'}" for package in _PACKAGES)
    if facts.driver:
        yield f"NVIDIA driver {facts.driver.version}"
        for gpu in facts.driver.gpus:
            place = f"cuda:{facts.gpus.index(gpu)}" if gpu in facts.gpus else "not visible"
            free = "an unknown part" if gpu.free_bytes is None else show_bytes(gpu.free_bytes)
            yield f"{gpu.name} ({place}): {free} of {show_bytes(gpu.total_bytes)} free"
    for name, value in sorted(environment.items()):
        if _RELEVANT.fullmatch(name):
            yield f"{name}={_HIDDEN if _SECRET_NAME.search(name) else value}"
