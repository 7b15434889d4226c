"""Which family reads and builds which architecture."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal_shard.checkpoint import files
from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.checkpoint.fields import Fields
from shoal_shard.layers.parts import Parts
from shoal_shard.models import deepseek, granite, llama, mistral, mixtral, nextn, phi3, qwen2, qwen3
from shoal_shard.models.model import Model

FAMILIES: dict[str, tuple[type[ModelConfig], Callable[[Parts, Any], Model]]] = {
    "LlamaForCausalLM": (llama.LlamaConfig, llama.build),
    "MistralForCausalLM": (mistral.MistralConfig, mistral.build),
    "Qwen2ForCausalLM": (qwen2.Qwen2Config, qwen2.build),
    "Qwen3ForCausalLM": (qwen3.Qwen3Config, qwen3.build),
    "Phi3ForCausalLM": (phi3.Phi3Config, phi3.build),
    "MixtralForCausalLM": (mixtral.MixtralConfig, mixtral.build),
    "Qwen3MoeForCausalLM": (qwen3.Qwen3MoeConfig, qwen3.build),
    "GraniteMoeForCausalLM": (granite.GraniteMoeConfig, granite.GraniteMoe),
    "DeepseekV2ForCausalLM": (deepseek.DeepseekV2Config, deepseek.DeepseekV2),
    "DeepseekV3ForCausalLM": (deepseek.DeepseekV3Config, deepseek.DeepseekV3),
    nextn.NEXTN: (deepseek.DeepseekV3Config, nextn.refuse_as_target),
}


def read_config(folder: Path) -> ModelConfig:
    file = Fields.of(folder / files.CONFIG)
    architecture = file.choices("architectures", FAMILIES)[0]
    config_class, _ = FAMILIES[architecture]
    return config_class.read(architecture, file)


def build_model(config: ModelConfig, parts: Parts) -> Model:
    """This rank's share of the model, with uninitialized weights. On the meta device it takes no memory."""
    _, build = FAMILIES[config.architecture]
    return build(parts.for_checkpoint(config), config)
