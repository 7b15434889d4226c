"""What this machine's processor can do."""

import platform
from pathlib import Path

_BFLOAT16_FEATURES = frozenset(("amx_bf16", "avx512_bf16", "bf16"))  # the last is Arm's
_CPUINFO = Path("/proc/cpuinfo")


def features(cpuinfo: Path = _CPUINFO) -> frozenset[str]:
    return frozenset(_field(cpuinfo, "flags", "Features").split())


def name() -> str:
    return _field(_CPUINFO, "model name") or platform.machine()


def _field(cpuinfo: Path, *names: str) -> str:
    try:
        with cpuinfo.open() as lines:
            return next((line for line in lines if line.startswith(names)), "").partition(":")[2].strip()
    except OSError:
        return ""


def multiplies_bfloat16() -> bool:
    """Without such instructions, a product of many bfloat16 tokens is several times slower than in float32."""
    return not _BFLOAT16_FEATURES.isdisjoint(features())
