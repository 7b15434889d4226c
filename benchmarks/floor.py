"""The shortest plausible time for a workload: prefill bound by arithmetic, and decode by memory traffic."""

from collections.abc import Mapping, Sequence
from typing import Any

BYTES_PER_VALUE = 2  # bfloat16


def floor_s(
    config: Mapping[str, Any], lengths: Sequence[Sequence[int]], matmul_flops_per_s: float, copy_bytes_per_s: float
) -> float:
    """For a dense model's config.json, and requests of (prompt tokens, output tokens) that all arrive at once."""
    hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    query_width, kv_width = heads * head_dim, config["num_key_value_heads"] * head_dim
    layer_weights: int = layers * hidden * (2 * query_width + 2 * kv_width + 3 * config["intermediate_size"])
    head_weights: int = hidden * config["vocab_size"]

    # Two operations per weight and token. Attention has two matmuls, and the causal mask halves them.
    prefill_flops: int = sum(2 * layer_weights * prompt + 2 * layers * query_width * prompt**2 for prompt, _ in lengths)

    # Prefill yields the first token. Each later step reads the weights once, and the KV of every request still going.
    steps = max(output for _, output in lengths) - 1
    kv_tokens_read = sum(prompt + step for prompt, output in lengths for step in range(1, output))
    decode_values: int = steps * (layer_weights + head_weights) + kv_tokens_read * layers * 2 * kv_width
    return prefill_flops / matmul_flops_per_s + decode_values * BYTES_PER_VALUE / copy_bytes_per_s
