"""Who holds each page of the KV pool, and the radix tree that finds pages by the tokens in them.

Pages change hands as soon as a step is scheduled, not when it has run. That is safe because the device runs steps in
order, and within a step every key is written before any is read.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from shoal_shard.scheduler.journal import CacheJournal

# A page's tokens. A first page's begin with the salt, if there is one, and all later pages are found through it.
_Key = tuple[int | str, ...]


@dataclass(eq=False, slots=True)
class _Node:
    """One full page, which follows the pages of its ancestors."""

    page: int
    key: _Key
    siblings: dict[_Key, "_Node"]
    children: dict[_Key, "_Node"]
    users: int


@dataclass(eq=False, slots=True)
class Lease:
    """A request's pages, in order. `nodes[i]` is the cache's entry for the contents of `pages[i]`."""

    pages: list[int] = field(default_factory=list)
    nodes: list[_Node] = field(default_factory=list)
    salt: str = ""


class PagePool:
    def __init__(self, pages: int, page_size: int, *, caching: bool, lookahead: int = 0) -> None:
        """A page's contents depend on its own tokens, those before them, and `lookahead` more."""
        self._lookahead = lookahead
        self.total_pages = pages
        self.page_size = page_size
        self._caching = caching
        self._free = list(range(pages, 0, -1))  # Page 0 is the padding's.
        self._roots: dict[_Key, _Node] = {}
        # Nodes without users, least recently used first. Whoever uses a node uses its ancestors and lets go of them
        # last, so the first entry is always a leaf.
        self._unused: OrderedDict[_Node, None] = OrderedDict()
        self.journal = CacheJournal(page_size)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def cached_pages(self) -> int:
        return len(self._unused)

    def lease(
        self, tokens: list[int], reusable_tokens: int, pages: int, spare_pages: int, salt: str = ""
    ) -> Lease | None:
        """Takes `pages` pages, starting with the longest cached prefix, if that leaves `spare_pages` for others."""
        nodes: list[_Node] = []
        children, reusable_pages = self._roots, reusable_tokens // self.page_size
        while len(nodes) < reusable_pages and (node := children.get(self._key(tokens, len(nodes), salt))):
            nodes.append(node)
            children = node.children
        shared = sum(node.users > 0 for node in nodes)
        if pages - shared + spare_pages > self.free_pages + self.cached_pages:
            return None
        for node in nodes:
            self._use(node)
        lease = Lease([node.page for node in nodes], nodes, salt)
        self.grow(lease, pages)
        return lease

    def grow(self, lease: Lease, pages: int) -> bool:
        """Brings the lease up to `pages` pages, or changes nothing."""
        held, free = lease.pages, self._free
        if pages - len(held) > len(free) + len(self._unused):
            return False
        while len(held) < pages:
            held.append(free.pop() if free else self._evict())
        return True

    def publish(self, lease: Lease, tokens: list[int], computed: int) -> None:
        """Lets other requests find the full pages among the first `computed` tokens."""
        if not self._caching:
            return
        nodes = lease.nodes
        for index in range(len(nodes), min(computed, len(tokens) - self._lookahead) // self.page_size):
            siblings, key = nodes[-1].children if nodes else self._roots, self._key(tokens, index, lease.salt)
            own = _Node(lease.pages[index], key, siblings, {}, 1)
            node = siblings.setdefault(key, own)  # A tuple's hash is not cached, so the key is looked up only once.
            if node is own:
                self.journal.add(node, nodes, tokens, lease.salt)
            else:
                if not node.users:
                    # Keep one copy of the two, or a request that fills the pool by itself could not finish.
                    self._free.append(node.page)
                    node.page = own.page
                self._use(node)
            nodes.append(node)

    def release(self, lease: Lease) -> None:
        self._free.extend(lease.pages[len(lease.nodes) :])
        for node, page in zip(reversed(lease.nodes), reversed(lease.pages[: len(lease.nodes)]), strict=True):
            if page != node.page:
                self._free.append(page)
            node.users -= 1
            if not node.users:
                self._unused[node] = None

    def _key(self, tokens: list[int], index: int, salt: str) -> _Key:
        own = tokens[index * self.page_size : (index + 1) * self.page_size + self._lookahead]
        return (salt, *own) if salt and not index else tuple(own)

    def _use(self, node: _Node) -> None:
        self._unused.pop(node, None)
        node.users += 1

    def _evict(self) -> int:
        node, _ = self._unused.popitem(last=False)
        del node.siblings[node.key]
        self.journal.evict(node)
        return node.page
