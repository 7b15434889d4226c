import asyncio

import pytest

from shoal_shard.server import process


@pytest.mark.parametrize(
    ("kills_after", "advice"),
    [(4, "Something outside Shoal"), (5, "The kernel's out-of-memory killer has been active")],
)
def test_a_sigkill_is_put_down_to_memory_only_if_the_kernel_has_killed_meanwhile(monkeypatch, kills_after, advice):
    monkeypatch.setattr(process, "_oom_kills", iter([4, kills_after]).__next__)

    async def kill():
        rank, events = process.RankProcess(0, [], {}), []
        await rank.connect()
        rank.child.process.kill()
        await rank.listen(events.append)
        await rank.close()
        return events[-1].report.death

    death = asyncio.run(kill())
    assert death.what == "was killed by SIGKILL"
    assert death.advice.startswith(advice)
