"""What Shoal aims for, and the published figures that it is set beside."""

from typing import NamedTuple

PEER_CARD = "NVIDIA H200"
PEER_SOURCE = (
    "mini-sglang commit 20fcd7f, called in process with no network or detokenizing, on one H200; not the same run"
)


class Published(NamedTuple):
    """Tokens/s on the peer's card, which measured 731 TFLOP/s and 4.28 TB/s."""

    floor: float
    peer: float
    target: float


PUBLISHED = {
    ("qwen3-8b", "single"): Published(282, 186, 245),
    ("qwen3-8b", "batch32"): Published(5_870, 4_110, 5_000),
    ("qwen3-8b", "mixed"): Published(12_900, 8_020, 10_500),
    ("qwen3-8b", "prefill"): Published(48_500, 37_100, 42_000),
    ("qwen3-0.6b", "single"): Published(3_470, 550, 1_200),
    ("qwen3-0.6b", "batch32"): Published(35_300, 9_400, 16_000),
    ("qwen3-0.6b", "mixed"): Published(35_600, 15_400, 24_000),
    ("qwen3-0.6b", "prefill"): Published(546_000, 274_000, 330_000),
}
SHARES_OF_FLOOR = {
    ("qwen2.5-72b-gptq-int4", "single"): 0.70,
    ("qwen3-30b-a3b", "single"): 0.45,
    ("qwen3-30b-a3b", "batch32"): 0.65,
    ("deepseek-v2-lite", "single"): 0.45,
    ("deepseek-v2-lite", "batch32"): 0.65,
}
FP8_SPEED_UP = 1.5  # of Qwen3-8B's `single`, over bfloat16
# Times llama.cpp's rate, at one stream, at sixteen and in prefill.
LLAMA_CPP_RATIOS = {"smollm2-135m": (1.1, 1.5, 1.5), "smollm2-360m": (1.1, 1.5, 1.5), "granite-3.1-1b": (1, 1, None)}


def target_tokens_per_s(model: str, workload: str, floor_tokens_per_s: float, device: str) -> float | None:
    """Rates do not carry from one kind of card to another, but shares of the floor do."""
    if published := PUBLISHED.get((model, workload)):
        return published.target * (1 if device == PEER_CARD else floor_tokens_per_s / published.floor)
    share = SHARES_OF_FLOOR.get((model, workload))
    return share and share * floor_tokens_per_s
