"""Which code builds which architecture."""

from shoal_shard.checkpoint.config import NEXTN, ModelConfig
from shoal_shard.errors import LaunchError
from shoal_shard.layers.parts import Parts
from shoal_shard.models.causal_lm import CausalLM
from shoal_shard.models.deepseek import deepseek
from shoal_shard.models.granite import granite_moe
from shoal_shard.models.llama import llama, mistral
from shoal_shard.models.mixtral import mixtral
from shoal_shard.models.qwen import qwen2, qwen3

BUILDERS = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": qwen3,
    "MixtralForCausalLM": mixtral,
    "Qwen3MoeForCausalLM": qwen3,
    "GraniteMoeForCausalLM": granite_moe,
    "DeepseekV2ForCausalLM": deepseek,
    "DeepseekV3ForCausalLM": deepseek,
}


def build_model(config: ModelConfig, parts: Parts) -> CausalLM:
    """This rank's share of the model, with uninitialized weights. On the meta device it takes no memory."""
    if config.architecture == NEXTN:
        raise LaunchError(
            f"{NEXTN} is a draft layer and not a whole model. Give --model-path the model that it is from."
        )
    return BUILDERS[config.architecture](config, parts.for_checkpoint(config))
