"""A checkpoint's mixture of experts, as each family spells it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from shoal_shard.checkpoint import files
from shoal_shard.checkpoint.fields import Fields


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    width: int
    top_k: int
    dense_layers: frozenset[int] = frozenset()  # these have an ordinary MLP instead
    shared_width: int = 0  # of the MLP that every token goes through as well
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    biased: bool = False
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1
    fused: bool = False  # stored as transformers holds them in memory, which `save_original_format=False` does


def as_stored(experts: ExpertsConfig, folder: Path) -> ExpertsConfig:
    return replace(experts, fused=any(name.endswith(".experts.gate_up_proj") for name in files.tensor_names(folder)))


def mixtral_experts(config: Fields) -> ExpertsConfig:
    return _sizes(config, config.spelling("num_local_experts", "num_experts"), "intermediate_size")


def qwen_experts(config: Fields) -> ExpertsConfig:
    step, layers = config.integer("decoder_sparse_step", 1), config.integer("num_hidden_layers")
    dense = {*config.integers("mlp_only_layers"), *(layer for layer in range(layers) if (layer + 1) % step)}
    experts = _sizes(config, config.spelling("num_experts", "num_local_experts"), "moe_intermediate_size")
    return replace(experts, dense_layers=frozenset(dense), renormalize=config.flag("norm_topk_prob"))


def deepseek_v2_experts(config: Fields) -> ExpertsConfig:
    config.choice("scoring_func", ("softmax",), "softmax")
    if config.flag("norm_topk_prob"):
        raise config.wrong("norm_topk_prob", "DeepSeek-V2 does not renormalize its experts' scores")
    experts = replace(_deepseek(config, dense_layers=0, shared=2, scale=1), renormalize=False)
    if config.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") == "greedy":
        return experts
    return _grouped(config, experts, config.integer("n_group"), config.integer("topk_group"), best=1)


def deepseek_v3_experts(config: Fields) -> ExpertsConfig:
    config.choice("scoring_func", ("sigmoid",), "sigmoid")
    config.choice("topk_method", ("noaux_tc",), "noaux_tc")
    experts = _deepseek(config, dense_layers=3, shared=1, scale=2.5)
    experts = replace(experts, scoring="sigmoid", biased=True, renormalize=config.flag("norm_topk_prob", True))
    return _grouped(config, experts, config.integer("n_group", 8), config.integer("topk_group", 4), best=2)


def _sizes(config: Fields, count_key: str, width_key: str) -> ExpertsConfig:
    count, top_k = config.integer(count_key), config.integer("num_experts_per_tok")
    if top_k > count:
        raise config.wrong("num_experts_per_tok", f"`{count_key}` is only {count}")
    return ExpertsConfig(count, config.integer(width_key), top_k)


def _deepseek(config: Fields, *, dense_layers: int, shared: int, scale: float) -> ExpertsConfig:
    if config.integer("moe_layer_freq", 1) != 1:
        raise config.wrong("moe_layer_freq", "Shoal supports 1")
    experts = _sizes(config, "n_routed_experts", "moe_intermediate_size")
    shared = 0 if config.is_null("n_shared_experts") else config.integer("n_shared_experts", shared, least=0)
    return replace(
        experts,
        dense_layers=frozenset(range(config.integer("first_k_dense_replace", dense_layers, least=0))),
        shared_width=shared * experts.width,
        scale=config.number("routed_scaling_factor", scale),
    )


def _grouped(config: Fields, experts: ExpertsConfig, groups: int, top_groups: int, best: int) -> ExpertsConfig:
    each = experts.count // groups
    if experts.count % groups or each < best:
        raise config.wrong("n_group", f"the {experts.count} experts must make equal groups of at least {best}")
    if top_groups > groups or top_groups * each < experts.top_k:
        raise config.wrong("topk_group", f"each token needs {experts.top_k} experts, from {groups} groups of {each}")
    return replace(experts, groups=groups, top_groups=top_groups, group_best=best)
