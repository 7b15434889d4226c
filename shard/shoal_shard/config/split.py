"""How work is divided among ranks: in whole units, and unevenly where they do not divide."""

from dataclasses import dataclass

from shoal_shard.errors import LaunchError


@dataclass(frozen=True)
class Share:
    """One rank's run of `total` things."""

    start: int
    stop: int
    total: int

    @classmethod
    def whole(cls, total: int) -> "Share":
        return cls(0, total, total)

    @property
    def size(self) -> int:
        return self.stop - self.start

    def times(self, width: int) -> "Share":
        """The same share, counted in the elements of things that are `width` wide."""
        return Share(self.start * width, self.stop * width, self.total * width)

    def blocks(self, size: int) -> "Share":
        """The blocks that this share touches, when the things come in blocks of `size`."""
        first = self.start // size
        return Share(first, -(-self.stop // size) if self.size else first, -(-self.total // size))


def split(total: int, ranks: int, what: str, unit: int = 1) -> list[Share]:
    """As `spread`, for things of which every rank needs some."""
    units = -(-total // unit)
    if ranks > units:
        in_units = f" in units of {unit}" if unit > 1 else ""
        raise LaunchError(
            f"The model's {total} {what} cannot be split{in_units} over {ranks} ranks. "
            f"Set --tp so that 1 to {units} ranks share them."
        )
    return spread(total, ranks, unit)


def spread(total: int, ranks: int, unit: int) -> list[Share]:
    """Each rank's share, in whole units of which the last may be partial. Earlier ranks take the extra ones."""
    each, extra = divmod(-(-total // unit), ranks)
    edges = [min(total, unit * (rank * each + min(rank, extra))) for rank in range(ranks + 1)]
    return [Share(edges[rank], edges[rank + 1], total) for rank in range(ranks)]


def split_experts(experts: int, width: int, ranks: int, ep_size: int, unit: int) -> list[tuple[Share, Share]]:
    """Each rank's experts, and its columns of them. The experts' width is split among neighbouring ranks."""
    if ranks % ep_size or ep_size > experts:
        sizes = ", ".join(str(size) for size in range(1, min(ranks, experts) + 1) if ranks % size == 0)
        raise LaunchError(
            f"--ep-size {ep_size} cannot divide {experts} experts among {ranks} ranks. Use one of {sizes}."
        )
    columns = spread(width, ranks // ep_size, unit)
    return [(held, own) for held in spread(experts, ep_size, 1) for own in columns]


def split_heads(heads: int, kv_heads: int, ranks: int) -> list[tuple[Share, Share]]:
    """Each rank's query heads and KV heads.

    A KV head stays with the query heads that read it. When ranks outnumber KV heads, each KV head is replicated on
    several ranks, which divide its query heads.
    """
    per_kv_head = heads // kv_heads
    if ranks <= kv_heads:
        return [(kv.times(per_kv_head), kv) for kv in split(kv_heads, ranks, "KV heads")]
    split(heads, ranks, "attention heads")  # refuses more ranks than heads
    shares = []
    for kv_head, replicas in enumerate(split(ranks, kv_heads, "ranks")):
        first = kv_head * per_kv_head
        for own in split(per_kv_head, replicas.size, "attention heads"):
            shares.append((Share(first + own.start, first + own.stop, heads), Share(kv_head, kv_head + 1, kv_heads)))
    return shares
