"""DeepSeek-V3's multi-token prediction layer, which drafts tokens for the model that it was trained with."""

from typing import NoReturn

import torch
from torch import Tensor, nn

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.errors import LaunchError
from shoal_shard.layers.linear import RowParallelLinear
from shoal_shard.layers.norm import RMSNorm
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.rotary import Rotary
from shoal_shard.layers.step import Step
from shoal_shard.layers.stream import Stream
from shoal_shard.models.deepseek import DeepseekLayer, DeepseekV3Config
from shoal_shard.models.model import Model

NEXTN = "DeepseekV3ForCausalLMNextN"  # the architecture of a layer that was exported from its model


class NextN(Model):
    """`config` is that of the folder with the layer: the target's own, or an exported one."""

    reads_previous_hidden = True

    def __init__(self, parts: Parts, config: DeepseekV3Config, target: Model) -> None:
        super().__init__()
        self.name = name = f"model.layers.{0 if config.architecture == NEXTN else config.num_hidden_layers}"
        # Methods, since a layer that was held here would count as this model's to load and to plan for.
        self._embed, self._logits = target.embed, target.logits
        size, eps = config.hidden_size, config.rms_norm_eps
        self.embedding_norm = RMSNorm(parts, f"{name}.enorm", size, eps)
        self.hidden_norm = RMSNorm(parts, f"{name}.hnorm", size, eps)
        self.merge = RowParallelLinear(parts, f"{name}.eh_proj", 2 * size, size)
        layer = DeepseekLayer(parts, config, name, 0, Rotary(parts, config), dense=False)
        self.layers = nn.ModuleList([layer])
        self.norm = RMSNorm(parts, f"{name}.shared_head.norm", size, eps)
        self.caches = [layer.attention.cache]

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embed(token_ids)

    def forward(self, step: Step) -> Tensor:
        """Row i joins token i + 1, which is `step.token_ids[i]`, with the final hidden state of token i.

        The logits of the result predict token i + 2, and the result stands in for the hidden state of token i + 1.
        """
        x = Stream(self.merge.forward(self._joined(step)))
        for layer in self.layers:
            layer(x, step)
        return x.normed(self.norm).tensor()

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden)

    def leaves(self, name: str) -> bool:
        copies = f"{self.name}.embed_tokens.", f"{self.name}.shared_head.head."
        return not name.startswith(f"{self.name}.") or name.startswith(copies)

    def _joined(self, step: Step) -> Tensor:
        embedded = self.embedding_norm(self.embed(step.token_ids), None)[0]
        return torch.cat([embedded, self.hidden_norm(step.previous_hidden, None)[0]], dim=1)


def build_nextn(config: ModelConfig, parts: Parts, target: Model, target_config: ModelConfig) -> NextN:
    if not (isinstance(config, DeepseekV3Config) and (config.architecture == NEXTN or config.num_nextn_predict_layers)):
        raise LaunchError(
            f"This {config.architecture} checkpoint has no NextN layer. "
            f"Use a DeepSeek-V3 checkpoint with `num_nextn_predict_layers`, or an exported {NEXTN} folder."
        )
    sizes, wanted = ((each.vocab_size, each.hidden_size) for each in (config, target_config))
    if sizes != wanted:
        raise LaunchError(
            f"The NextN layer has the vocabulary and hidden sizes {sizes}, but the target has {wanted}. "
            "Use the layer that was trained with this target."
        )
    return NextN(parts.for_draft(config).for_checkpoint(config), config, target)


def refuse_as_target(parts: Parts, config: ModelConfig) -> NoReturn:
    raise LaunchError(f"{NEXTN} is a draft layer and not a whole model. Give --model-path the model that it is from.")
