"""What a compiled kernel asks of a card, and what its inner loop does, read with the tools that come with Triton."""

import re
import subprocess
import tempfile
from collections import Counter

from triton import knobs


def resources(binary):
    usage = dict(re.findall(r"(\w+):(\d+)", _read(binary, knobs.nvidia.cuobjdump, "--dump-resource-usage")))
    threads, registers = 32 * binary.metadata.num_warps, int(usage["REG"])
    return {
        "shared_bytes": binary.metadata.shared,
        "tensor_memory_columns": binary.metadata.tmem_size or 0,
        "threads": threads,
        "thread_registers": registers,
        "registers": threads * -(-registers // 8) * 8,  # They are handed out in eights.
        "spilled_bytes": int(usage["STACK"]),  # of each thread
    }


def inner_loop(binary):
    """Counts each opcode in the shortest loop that both loads from global memory and uses the tensor cores."""
    sass = _read(binary, knobs.nvidia.nvdisasm, "--print-code")
    labels = re.finditer(r"^(\.L_x_\d+):", sass, re.M)
    loops = [sass[label.start() : max(0, sass.rfind(f"`({label[1]})"))] for label in labels]
    loop = min((each for each in loops if "MMA" in each and "LDG" in each), key=len)
    return Counter(re.findall(r"\*/\s+(?:@\S+\s+)?((?:WARPGROUP\.)?[A-Z0-9]+)", loop))


def _read(binary, tool, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.run([tool.path, option, file.name], capture_output=True, text=True, check=True).stdout
