"""DeepSeek-V3's multi-token prediction layer, which drafts tokens for the model that it was trained with."""

import torch
from torch import Tensor

from shoal_shard.checkpoint.config import NEXTN, ModelConfig
from shoal_shard.config.split import Share, spread
from shoal_shard.errors import LaunchError
from shoal_shard.layers.decoder import Decoder
from shoal_shard.layers.linear import Linear, Projection
from shoal_shard.layers.norm import RMSNorm
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.rotary import Rotary
from shoal_shard.layers.step import Step
from shoal_shard.models.causal_lm import CausalLM
from shoal_shard.models.deepseek import deepseek_layer
from shoal_shard.models.model import Model


class NextN(Model):
    """One rank's share of the layer. The embedding and the head are the target's."""

    reads_previous_hidden = True

    def __init__(self, parts: Parts, config: ModelConfig, name: str, target: CausalLM) -> None:
        super().__init__()
        self.parts, self.name = parts, name
        # Methods, since a layer that was held here would count as this model's to load and to plan for.
        self.embed, self._logits = target.embed, target.logits
        size, eps, group = config.hidden_size, config.norm_eps, parts.layout.shard
        self.embedding_norm = RMSNorm(parts, f"{name}.enorm", size, eps)
        self.hidden_norm = RMSNorm(parts, f"{name}.hnorm", size, eps)
        inputs = spread(2 * size, group.size, parts.split_unit)[group.rank]
        merged = Projection(f"{name}.eh_proj", Share.whole(size))
        self.merge = Linear(parts, inputs, [merged], bias=False, usually_packed=False)
        layer = deepseek_layer(config, parts, name, 0, Rotary(parts, config.rope, config.head_dim), sparse=True)
        self.decoder = Decoder(parts, [layer], RMSNorm(parts, f"{name}.shared_head.norm", size, eps))
        self.layers, self.caches = self.decoder.registered, self.decoder.caches

    def forward(self, step: Step) -> Tensor:
        """Row i joins token i + 1, which is `step.token_ids[i]`, with the final hidden state of token i.

        The logits of the result predict token i + 2, and the result stands in for the hidden state of token i + 1.
        """
        assert step.previous_hidden is not None
        hidden: Tensor = self.decoder(self._merged(step.token_ids, step.previous_hidden), step)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden)

    def leaves(self, name: str) -> bool:
        copies = f"{self.name}.embed_tokens.", f"{self.name}.shared_head.head."
        return not name.startswith(f"{self.name}.") or name.startswith(copies)

    def _merged(self, token_ids: Tensor, previous_hidden: Tensor) -> Tensor:
        embedded, inputs = self.embedding_norm(self.embed(token_ids), None)[0], self.merge.inputs
        both = torch.cat([embedded, self.hidden_norm(previous_hidden, None)[0]], dim=1)
        partial = self.merge(both[:, inputs.start : inputs.stop].contiguous()) if inputs.size else embedded.zero_()
        return self.parts.layout.shard.all_reduce(partial)


def build_nextn(config: ModelConfig, parts: Parts, target: CausalLM) -> NextN:
    """`config` is that of the folder with the layer: the target's own, or an exported one. `load_weights` fills it."""
    if config.architecture != NEXTN and not config.nextn_layers:
        raise LaunchError(
            f"This {config.architecture} checkpoint has no NextN layer. "
            f"Use a DeepSeek-V3 checkpoint with `num_nextn_predict_layers`, or an exported {NEXTN} folder."
        )
    sizes, wanted = (config.vocab_size, config.hidden_size), (target.head.own.total, target.head.weight.shape[1])
    if sizes != wanted:
        raise LaunchError(
            f"The NextN layer has the vocabulary and hidden sizes {sizes}, but the target has {wanted}. "
            "Use the layer that was trained with this target."
        )
    name = f"model.layers.{0 if config.architecture == NEXTN else config.layers}"
    return NextN(parts.for_draft(config).for_checkpoint(config), config, name, target)
