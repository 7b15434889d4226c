"""A decoder-only language model, as the engine sees every family."""

from collections.abc import Sequence

from torch import Tensor

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.layers.decoder import Decoder, DecoderLayer
from shoal_shard.layers.norm import RMSNorm
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.step import Step
from shoal_shard.layers.vocabulary import TokenMatrix
from shoal_shard.models.model import Model


class CausalLM(Model):
    """One rank's share of an embedding, decoder layers, a final norm and a head."""

    def __init__(self, parts: Parts, config: ModelConfig, layers: Sequence[DecoderLayer]) -> None:
        super().__init__()
        sizes = config.vocab_size, config.hidden_size
        self.embedding = TokenMatrix(parts, "model.embed_tokens", *sizes, "lm_head" if config.tied_head else None)
        self.decoder = Decoder(parts, layers, RMSNorm(parts, "model.norm", config.hidden_size, config.norm_eps))
        self.head = self.embedding if config.tied_head else TokenMatrix(parts, "lm_head", *sizes)
        self.layers, self.caches = self.decoder.registered, self.decoder.caches
        self.multipliers = config.multipliers
        self.draft_names = tuple(f"model.layers.{config.layers + extra}." for extra in range(config.nextn_layers))

    def forward(self, step: Step) -> Tensor:
        """The hidden states after the final norm, [tokens, hidden_size]. Writes the step's keys and values."""
        hidden: Tensor = self.decoder(self.embed(step.token_ids), step)
        return hidden

    def embed(self, token_ids: Tensor) -> Tensor:
        return _scaled(self.embedding.embed(token_ids), self.multipliers.embedding)

    def logits(self, hidden: Tensor) -> Tensor:
        """Maps [n, hidden_size] to [n, vocab_size], the same on every rank of the shard."""
        return _scaled(self.head.logits(hidden), self.multipliers.logits)

    def leaves(self, name: str) -> bool:
        return name.startswith(self.draft_names)


def _scaled(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x.mul_(multiplier)
