"""A decoder-only language model, as the engine sees every family."""

from collections.abc import Sequence
from itertools import chain

from torch import Tensor, nn

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.layers.decoder import Decoder, DecoderLayer
from shoal_shard.layers.norm import RMSNorm
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.step import Step
from shoal_shard.layers.vocabulary import TokenMatrix
from shoal_shard.models.model import Model


def held_bytes(model: nn.Module) -> int:
    """With shared tensors counted once and the RoPE table included."""
    return sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))


class CausalLM(Model):
    """One rank's share of an embedding, decoder layers, a final norm and a head."""

    def __init__(self, parts: Parts, config: ModelConfig, layers: Sequence[DecoderLayer]) -> None:
        super().__init__()
        sizes = config.vocab_size, config.hidden_size
        self.embedding = TokenMatrix(parts, "model.embed_tokens", *sizes, "lm_head" if config.tied_head else None)
        self.decoder = Decoder(parts, layers, RMSNorm(parts, "model.norm", config.hidden_size, config.norm_eps))
        self.head = self.embedding if config.tied_head else TokenMatrix(parts, "lm_head", *sizes)
        self.caches = self.decoder.caches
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

    @property
    def weight_bytes(self) -> int:
        """What this rank holds."""
        return held_bytes(self)

    def activation_bytes(self, tokens: int, pod_tokens: int) -> int:
        """The most that a forward pass holds at once, when this shard brings `tokens` of the pod's `pod_tokens`.

        The scratch memory of attention and sampling is apart from this: see `Kernels.workspace_bytes`.
        """
        return self.decoder.activation_bytes(tokens, pod_tokens)

    def logits_bytes(self, rows: int) -> int:
        """The most that `logits` holds at once, its result included."""
        return self.head.logits_bytes(rows)


def _scaled(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x.mul_(multiplier)
