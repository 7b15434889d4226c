"""What speculative decoding asks of a drafter. Both calls only enqueue device work, so both can be captured."""

from typing import Protocol

from torch import Tensor

from shoal_shard.device.builder import StepInputs


class Drafter(Protocol):
    def draft(self, rows: Tensor, counts: tuple[int, ...], max_kv_length: int, paths: Tensor) -> None:
        """Writes each row's drafts after its root in the row table, and their tree into `paths`, which holds
        `fixed_paths` until it does. `counts` is the number of rows on each shard of the pod."""

    def extend(self, inputs: StepInputs, hidden: Tensor, last: Tensor) -> None:
        """Catches up with a step whose tokens are now in the row table, before the rows move on.

        `hidden` is the target's output for the step's tokens, with accepted paths moved to the front of their trees,
        and `last` is the index in it of each request's last token that stays.
        """
