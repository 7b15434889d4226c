"""DeepSeek-V2 and V3: latent attention, then an MLP in the first layers and routed and shared experts in the rest."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from shoal_kernels.interface import LatentShape, Routing
from shoal_shard.checkpoint.config import Count, Flag, Integer, IntegerOrNull, Key, MoeConfig, Number, Size
from shoal_shard.checkpoint.fields import Fields
from shoal_shard.layers.latent_attention import LatentAttention
from shoal_shard.layers.mlp import GatedMLP
from shoal_shard.layers.moe import ExpertNames, MixtureOfExperts
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.rotary import Rotary
from shoal_shard.models.llama import GATE_UP_DOWN, LlamaLayer, LlamaModel

EXPERTS = ExpertNames("mlp", "gate", ("experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"))
DRAFT_LAYERS = "num_nextn_predict_layers", "num_mtp_layers"


@dataclass(frozen=True, kw_only=True)
class DeepseekV2Config(MoeConfig):
    model_type = "deepseek_v2"
    latent_attention = True
    q_lora_rank: IntegerOrNull  # None makes the queries with one matrix
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Annotated[int, Key(Fields.paired, required=True)]
    v_head_dim: Size
    first_k_dense_replace: Count
    mlp_bias: Flag = False
    num_experts: Annotated[int, Key(required=True, spellings=("n_routed_experts",))]
    n_shared_experts: Annotated[int, Key(Fields.count, null=0)]
    moe_intermediate_size: Size
    n_group: Size
    topk_group: Size
    norm_topk_prob: Flag
    routed_scaling_factor: Number

    @classmethod
    def prepare(cls, file: Fields) -> Fields:
        file.choice("scoring_func", ("softmax",), "softmax")
        if file.flag("norm_topk_prob"):
            raise file.wrong("norm_topk_prob", "DeepSeek-V2 does not renormalize its experts' scores")
        if file.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") == "greedy":
            file = file.overridden(n_group=1, topk_group=1)
        return file.overridden(head_dim=None)

    @property
    def routing(self) -> Routing:
        groups = self.n_group, self.topk_group
        return Routing(self.num_experts_per_tok, "softmax", self.norm_topk_prob, self.routed_scaling_factor, *groups)

    def check(self, file: Fields) -> None:
        super().check(file)
        if file.flag("attention_bias"):
            raise file.wrong("attention_bias", "Shoal's latent attention has no biases")
        if not file.flag("rope_interleave", True):
            raise file.wrong("rope_interleave", "Shoal's latent attention rotates adjacent pairs")
        if file.integer("moe_layer_freq", 1) != 1:
            raise file.wrong("moe_layer_freq", "Shoal supports 1")
        groups, top_k, best = self.n_group, self.num_experts_per_tok, self.routing.group_best
        each, left_over = divmod(self.num_experts, groups)
        if left_over or each < best:
            raise file.wrong("n_group", f"the {self.num_experts} experts must make equal groups of at least {best}")
        if self.topk_group > groups or self.topk_group * each < top_k:
            raise file.wrong("topk_group", f"each token needs {top_k} experts, from {groups} groups of {each}")


@dataclass(frozen=True, kw_only=True)
class DeepseekV3Config(DeepseekV2Config):
    model_type = "deepseek_v3"
    n_group: Integer
    topk_group: Integer
    # Draft layers that may be stored after the model's own.
    num_nextn_predict_layers: Annotated[int, Key(Fields.count, spellings=DRAFT_LAYERS)] = 1

    @classmethod
    def prepare(cls, file: Fields) -> Fields:
        file.choice("scoring_func", ("sigmoid",), "sigmoid")
        file.choice("topk_method", ("noaux_tc",), "noaux_tc")
        return file.overridden(head_dim=None)

    @property
    def routing(self) -> Routing:
        return replace(super().routing, scoring="sigmoid", group_best=2)


class DeepseekLayer(LlamaLayer):
    def __init__(
        self, parts: Parts, config: DeepseekV2Config, name: str, index: int, rotary: Rotary, *, dense: bool
    ) -> None:
        sizes = LatentShape(config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim, config.v_head_dim)
        # YaRN's magnitude multiplies the whole of each query and key, and not only the rotated part.
        rope = config.rope_parameters
        magnitude = 1 + 0.1 * math.log(max(rope["factor"], 1)) * rope.get("mscale_all_dim", 0)
        scale = (sizes.key_dim + sizes.rotary_dim) ** -0.5 * magnitude**2
        attention = LatentAttention(parts, config, f"{name}.self_attn", index, rotary, sizes, config.q_lora_rank, scale)
        super().__init__(parts, config, name, attention, (_mlp if dense else _experts)(parts, config, name))


class DeepseekV2(LlamaModel):
    def __init__(self, parts: Parts, config: DeepseekV2Config) -> None:
        rotary, first_sparse = Rotary(parts, config), config.first_k_dense_replace
        layers = [
            DeepseekLayer(parts, config, f"model.layers.{index}", index, rotary, dense=index < first_sparse)
            for index in range(config.num_hidden_layers)
        ]
        super().__init__(parts, config, layers)


class DeepseekV3(DeepseekV2):
    def __init__(self, parts: Parts, config: DeepseekV3Config) -> None:
        super().__init__(parts, config)
        drafts = range(config.num_hidden_layers, config.num_hidden_layers + config.num_nextn_predict_layers)
        self.draft_names = tuple(f"model.layers.{index}." for index in drafts)

    def leaves(self, name: str) -> bool:
        return name.startswith(self.draft_names)


def _mlp(parts: Parts, config: DeepseekV2Config, name: str) -> GatedMLP:
    return GatedMLP(parts, config, f"{name}.mlp", GATE_UP_DOWN, bias=config.mlp_bias)


def _experts(parts: Parts, config: DeepseekV2Config, name: str) -> MixtureOfExperts:
    shared, width = None, config.moe_intermediate_size
    if wide := config.n_shared_experts * width:
        shared = GatedMLP(parts, config, f"{name}.mlp.shared_experts", GATE_UP_DOWN, bias=config.mlp_bias, width=wide)
    bias = "e_score_correction_bias" if isinstance(config, DeepseekV3Config) else None
    return MixtureOfExperts(parts, config, name, EXPERTS, width, config.routing, router_bias=bias, shared=shared)
