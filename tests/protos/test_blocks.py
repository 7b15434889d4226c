import random
from unittest.mock import Mock

import pytest

from shoal.blocks import BLOCK_TOKENS, block_hashes, salt_hash
from shoal.v1.shard_pb2 import CacheReport, RouterMessage
from shoal_shard.scheduler import journal
from shoal_shard.scheduler.inbox import Inbox
from tests.support.pages import page_pool


def test_a_hash_covers_every_token_before_it_and_no_partial_block():
    tokens = list(range(3 * BLOCK_TOKENS + 5))
    hashes, changed = block_hashes(tokens), block_hashes([*tokens[:BLOCK_TOKENS], 7, *tokens[BLOCK_TOKENS + 1 :]])
    assert [a == b for a, b in zip(hashes, changed, strict=True)] == [True, False, False]
    assert block_hashes(tokens[BLOCK_TOKENS:], previous=hashes[0]) == hashes[1:]


@pytest.mark.parametrize("page_size", [1, 16, 64, 256])
def test_reports_predict_what_the_pool_supplies_for_early_and_late_watchers(page_size, monkeypatch):
    monkeypatch.setattr(journal, "MAX_BLOCKS_PER_REPORT", 5)
    rng, pool, views = random.Random(page_size), page_pool(2048 // page_size, page_size), []
    parts = [[rng.randrange(1000) for _ in range(200)] for _ in range(3)]
    hits = set()
    for turn in range(120):
        if turn in (0, 60):
            views.append((pool.journal.watch(turn), set()))
        tokens = [token for _ in range(rng.randint(1, 4)) for token in rng.choice(parts)]
        for watch, view in views:
            while watch:
                watch.report(report := CacheReport())
                assert len(report.added) + len(report.evicted) <= 5
                view |= set(report.added)
                view -= set(report.evicted)
        salt = rng.choice(["", "a"])
        lease = pool.lease(tokens, len(tokens), spare_pages=0, salt=salt)
        unit = max(page_size, BLOCK_TOKENS)
        hits.add(supplied := len(lease.nodes) * page_size // unit)
        for _, view in views:
            assert (
                sum(block in view for block in block_hashes(tokens, salt_hash(salt))) * BLOCK_TOKENS // unit == supplied
            )
        assert pool.advance(lease, 0, -(-len(tokens) // page_size))
        pool.publish(lease, tokens, len(tokens))
        pool.release(lease)
    assert len(hits) > 2


def test_a_stream_that_asks_gets_what_is_cached_once_and_other_streams_get_nothing():
    pool, tokens = page_pool(16, 16), list(range(130))
    lease = pool.lease(tokens, 0, spare_pages=0)
    assert pool.advance(lease, 0, 9)
    pool.publish(lease, tokens, len(tokens))
    inbox = Inbox(Mock(pool=pool), model=None, grammars=None, max_open_requests=1)
    inbox.receive(1, RouterMessage(watch_cache=True))
    inbox.receive(2, RouterMessage())
    assert inbox.outboxes[1] and not inbox.outboxes[2]
    assert sorted(inbox.outboxes[1].take().cache.added) == sorted(block_hashes(tokens))
    assert not inbox.outboxes[1]
