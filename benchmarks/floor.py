"""The shortest plausible time for a workload: prefill bound by arithmetic, and decode by memory traffic."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Attention(NamedTuple):
    """Of one layer."""

    weights: int
    pair_width: int  # multiplications where a query meets a key, over all heads
    cached_values: int  # for each token


class Mlps(NamedTuple):
    """Of all layers together."""

    dense_weights: int  # those that every token meets
    router_weights: int = 0
    expert_weights: int = 0
    chosen_share: float = 0  # of the experts, for one token


class Work(NamedTuple):
    prefill_flops: float
    decode_flops: float
    decode_bytes: float


def floor_s(
    config: Mapping[str, Any], lengths: Sequence[Sequence[int]], matmul_flops_per_s: float, copy_bytes_per_s: float
) -> float:
    work = _work(config, lengths)
    return work.prefill_flops / matmul_flops_per_s + work.decode_bytes / copy_bytes_per_s


def limit_s(
    config: Mapping[str, Any], lengths: Sequence[Sequence[int]], flops_per_s: float, bytes_per_s: float
) -> float:
    """The floor on a CPU, where a few streams are enough for decode to be bound by arithmetic."""
    work = _work(config, lengths)
    return work.prefill_flops / flops_per_s + max(work.decode_flops / flops_per_s, work.decode_bytes / bytes_per_s)


def _work(config: Mapping[str, Any], lengths: Sequence[Sequence[int]]) -> Work:
    """For a model's config.json, and requests of (prompt tokens, output tokens) that all arrive at once."""
    layers, attention, mlps = config["num_hidden_layers"], _attention(config), _mlps(config)
    common_weights = layers * attention.weights + mlps.dense_weights
    token_weights = common_weights + mlps.router_weights + mlps.chosen_share * mlps.expert_weights

    # Two operations per multiplication, and the causal mask halves attention's.
    prefill_flops = sum(2 * token_weights * prompt + layers * attention.pair_width * prompt**2 for prompt, _ in lengths)

    # Prefill yields the first token. Each later step reads the KV of every request still going, and the weights once:
    # of the experts, those that any of its tokens chooses, if they choose evenly and independently.
    batches = [sum(output > step for _, output in lengths) for step in range(1, max(output for _, output in lengths))]
    packed = sum(common_weights + mlps.expert_weights * (1 - (1 - mlps.chosen_share) ** batch) for batch in batches)
    head_weights = config["hidden_size"] * config["vocab_size"]
    packs_head = (config.get("quantization_config") or {}).get("quant_method") == "int8"
    packed += len(batches) * head_weights * packs_head
    unpacked = len(batches) * (head_weights * (not packs_head) + mlps.router_weights)
    kv_tokens_read = sum(prompt + step for prompt, output in lengths for step in range(1, output))
    values = unpacked + kv_tokens_read * layers * attention.cached_values
    decode_bytes = packed * _bytes_per_weight(config) + values * _bytes_per_value(config)
    decode_flops = 2 * (sum(batches) * (token_weights + head_weights) + kv_tokens_read * layers * attention.pair_width)
    return Work(prefill_flops, decode_flops, decode_bytes)


def _attention(config: Mapping[str, Any]) -> Attention:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if latent := config.get("kv_lora_rank"):
        key, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
        query_width, rank = heads * (key + rotary), config.get("q_lora_rank")
        weights = rank * (hidden + query_width) if rank else hidden * query_width
        weights += hidden * (latent + rotary) + latent * heads * (key + value) + heads * value * hidden
        return Attention(weights, query_width + heads * value, latent + rotary)
    head_dim = config.get("head_dim") or hidden // heads
    query_width, kv_width = heads * head_dim, config["num_key_value_heads"] * head_dim
    return Attention(2 * hidden * (query_width + kv_width), 2 * query_width, 2 * kv_width)


def _mlps(config: Mapping[str, Any]) -> Mlps:
    hidden, layers, width = config["hidden_size"], config["num_hidden_layers"], config["intermediate_size"]
    experts = config.get("n_routed_experts") or config.get("num_experts") or config.get("num_local_experts")
    if not experts:
        return Mlps(3 * layers * hidden * width)
    sparse_layers = layers - config.get("first_k_dense_replace", 0)
    each_expert = 3 * sparse_layers * hidden * config.get("moe_intermediate_size", width)
    dense = 3 * (layers - sparse_layers) * hidden * width + config.get("n_shared_experts", 0) * each_expert
    return Mlps(dense, sparse_layers * hidden * experts, experts * each_expert, config["num_experts_per_tok"] / experts)


def _bytes_per_value(config: Mapping[str, Any]) -> int:
    return 4 if config.get("dtype") == "float32" else 2


def _bytes_per_weight(config: Mapping[str, Any]) -> float:
    match config.get("quantization_config"):
        case None:
            return _bytes_per_value(config)
        case {"quant_method": "fp8"}:
            return 1 + 4 / 128**2
        case {"quant_method": "int8"}:
            return 1 + 2 / 32
        case {"bits": 4, "group_size": int(group_size)}:  # A group has a float16 scale and a 4-bit zero.
            return 0.5 + (2.5 / group_size if group_size > 0 else 0)
        case other:
            raise ValueError(f"No floor is known for the quantization {other}")
