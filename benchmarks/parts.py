"""What a run can measure, in which order, and at what sizes."""

from dataclasses import dataclass
from pathlib import Path

WORKLOADS = ("single", "batch32", "mixed", "prefill")
CPU_MODEL, CPU_CHECKPOINT = "smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODELS = ("qwen3-8b", "qwen3-0.6b", "deepseek-v2-lite", "qwen3-30b-a3b", "qwen2.5-72b-gptq-int4")
# A part MODEL+VARIANT serves the model with these flags, and runs the workloads that they can change.
VARIANTS = {
    "": ((), WORKLOADS),
    "fp8": (("--quantization", "fp8"), WORKLOADS),
    "tuned": ((), WORKLOADS),  # with the table of the part `tune`
    "fused": (("--enable-fused-projections",), ("single",)),
    "chained": (("--enable-fused-projections", "--enable-dependent-launch"), ("single",)),
    "piecewise": (("--enable-piecewise-cuda-graph",), ("single", "mixed")),
}
_ON_A_CARD = "-m", "gpu and not simulated_gpu"
TESTS = {
    "kernels": (*_ON_A_CARD, "-k", "not flashinfer", "tests/kernels"),
    "tests": (*_ON_A_CARD, "-k", "not flashinfer", "--ignore", "tests/kernels"),
    "flashinfer": (*_ON_A_CARD, "-k", "flashinfer"),
}
HOST_SCRIPTS = ("host", "launches", "router")  # These need no card.
SCRIPTS = {name: f"benchmarks.{name}" for name in ("answer", "attention", "matmul", "nextn", "startup", *HOST_SCRIPTS)}
SCRIPTS["compile"] = "benchmarks.torch_compile"
DOCTORED = "deepseek-r1", "mixtral-8x7b"  # No one card holds these, so their kernels are checked on their first layers.
TUNED = GPU_MODELS[:2]

# The most telling come first: whether it serves at all, the figures that have targets, and then whether all is right.
# Those that wait for nvcc or for torch.compile come last.
GPU_PARTS = (
    *("answer", "qwen3-8b", "qwen3-0.6b", "kernels", "tests", "doctor", *GPU_MODELS[2:], "qwen3-8b+fp8", "startup"),
    *("tune", *(f"{model}+tuned" for model in TUNED), "curve", "nextn", "matmul", "attention", "flashinfer"),
    "compile",
)

# On the CPU a part MODEL+VARIANT is a row, in which Shoal is paired with llama.cpp.
PAIRED_MODELS = {
    CPU_MODEL: CPU_CHECKPOINT,
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite-3.1-1b": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
PEER_FILE_TYPES = {"": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
# Requests that are sent at once, and the tokens in each one's prompt and output.
PAIRED_LOADS = {"1 stream": (1, 32, 64), "16 streams": (16, 32, 32), "prefill": (1, 1024, 1)}
CPU_PARTS = (
    *(f"{model}+{variant}".rstrip("+") for model in (CPU_MODEL, "smollm2-360m") for variant in PEER_FILE_TYPES),
    "granite-3.1-1b",
)

_SERVED = (f"{model}+{variant}".rstrip("+") for model in GPU_MODELS for variant in VARIANTS)
ALL_PARTS = (*TESTS, *SCRIPTS, "doctor", "tune", "ceilings", "curve", *_SERVED, *CPU_PARTS)


@dataclass(frozen=True)
class Options:
    device: str
    rehearse: bool
    afresh: bool
    workloads: tuple[str, ...]
    repeats: int
    launches: int
    out: Path
    serve_flags: tuple[str, ...]


@dataclass(frozen=True)
class Sizes:
    """How much work suits a machine."""

    scale: float
    main_model: str  # for the curve, and for start-up by phase
    curve_streams: tuple[int, ...]
    curve_prompt_tokens: int
    curve_output_tokens: int
    part_minutes: float  # A part that takes longer is taken to hang.
    tuning_s: int = 150  # for each model


GPU_SIZES = Sizes(1, "qwen3-8b", (1, 4, 16, 32, 64, 128, 256), 512, 256, part_minutes=20)
CPU_SIZES = Sizes(0.25, CPU_MODEL, (1, 2, 4, 8, 16), 32, 64, part_minutes=60)
REHEARSAL_SIZES = Sizes(0.02, "qwen3-0.6b", (1, 2), 8, 8, part_minutes=10, tuning_s=30)
REHEARSAL_FLAGS = ("--max-running-requests", "4", "--chunked-prefill-size", "32", "--context-length", "128")
REHEARSED_TESTS = 4  # of each part's, since `make test` runs them all on the same simulated card
