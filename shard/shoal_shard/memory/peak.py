"""Holds the memory plan against what a rank has really taken of its GPU."""

import logging

import torch

from shoal_shard.config.sizes import show_bytes

log = logging.getLogger(__name__)


class PeakMeter:
    """The most of its GPU that this rank has taken since the meter was made."""

    def __init__(self, device: torch.device, *, alone: bool) -> None:
        """What PyTorch does not allocate shows only in the card's total, so it counts for a rank that is `alone`."""
        self._device, self._alone = device, alone
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        self._reserved_bytes = torch.cuda.memory_reserved(device)
        self._unseen_bytes = self._outside_torch_bytes()

    def report(self, planned_bytes: int) -> int:
        """Logs the peak beside the plan, and returns it."""
        peak_bytes: int = torch.cuda.max_memory_reserved(self._device) - self._reserved_bytes
        if self._alone:
            peak_bytes += max(self._outside_torch_bytes() - self._unseen_bytes, 0)
        log.info("Peak memory: planned %s, measured %s", show_bytes(planned_bytes), show_bytes(peak_bytes))
        if peak_bytes > planned_bytes:
            log.warning("That is above the plan. Unless another process grew meanwhile, lower --mem-fraction-static.")
        return peak_bytes

    def _outside_torch_bytes(self) -> int:
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        return int(total_bytes - free_bytes - torch.cuda.memory_reserved(self._device))
