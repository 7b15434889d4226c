"""All that the engine knows of a model, whatever its family, and whether it is served or drafts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from shoal_shard.layers.cache import CacheSpec
from shoal_shard.layers.slices import Stored
from shoal_shard.layers.step import Step


class Model(Stored, ABC):
    """One rank's share. The loader, the proof and the memory plan find what it is made of by walking its modules."""

    caches: Sequence[CacheSpec]  # one for each layer
    reads_previous_hidden = False  # whether its steps must bring `previous_hidden`

    @abstractmethod
    def forward(self, step: Step) -> Tensor:
        """The hidden states after the final norm, [tokens, hidden_size]. Writes the step's tokens to the caches."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Maps [n, hidden_size] to [n, vocab_size], the same on every rank of the shard."""
