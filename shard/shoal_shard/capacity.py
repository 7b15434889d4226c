"""The sizes that bound every step: the flags, with the device's defaults filled in."""

from dataclasses import dataclass

from shoal_shard.settings import EngineSettings


@dataclass(frozen=True)
class Capacity:
    context_length: int
    running_requests: int
    prefill_tokens: int  # in one step, on top of its decodes
    page_size: int
    buckets: tuple[int, ...]  # the batch sizes that have a graph, ascending

    @property
    def step_tokens(self) -> int:
        return self.prefill_tokens + self.running_requests

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


def resolve_capacity(settings: EngineSettings, context_length: int, *, on_gpu: bool) -> Capacity:
    running = settings.max_running_requests or (256 if on_gpu else 32)
    chunk = settings.chunked_prefill_size or (8192 if on_gpu else 512)
    # The plain kernels read lengths on the host, which a CUDA graph cannot do.
    no_graphs = settings.disable_cuda_graph or (on_gpu and settings.plain_kernels)
    return Capacity(
        context_length=context_length,
        running_requests=running,
        prefill_tokens=context_length if chunk == -1 else min(chunk, context_length * running),
        page_size=settings.page_size,
        buckets=() if no_graphs else _buckets(settings.cuda_graph_bs, settings.cuda_graph_max_bs, running),
    )


def _buckets(listed: tuple[int, ...], largest: int | None, running: int) -> tuple[int, ...]:
    largest = min(largest or max(listed, default=512), running)
    sizes = listed or (1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, largest, 32))
    return (*sorted({size for size in sizes if size < largest}), largest)
