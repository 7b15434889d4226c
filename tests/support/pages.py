"""A page pool for layers that all see the whole context."""

from shoal_shard.config.capacity import Capacity
from shoal_shard.scheduler.pages import PagePool


def page_pool(pages, page_size):
    return PagePool(Capacity(pages * page_size, 1, 1, page_size, ()), pages, caching=True)
