import json

import pytest

from shoal_cli.main import main
from tests.support.engine import random_prompt
from tests.support.models import reference_greedy
from tests.support.servers import Server


@pytest.mark.slow
def test_two_ranks_with_unequal_memory_serve_with_the_pool_that_was_planned(small_model, capsys):
    folder, prompt = small_model("qwen2"), random_prompt(40)
    # Two shared cards had 33,063 and 43,604 MiB free. The large batch keeps the CPU's own limit from sizing the pool.
    flags = ["--tp-size", "2", "--free-memory", "33063KiB,43604KiB", "--mem-fraction-static", "0.9"]
    flags += ["--disable-cuda-graph", "--max-running-requests", "160", "--chunked-prefill-size", "64"]
    assert main(["plan", "--model-path", str(folder), "--device", "cpu", "--json", *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    tightest = plan["ranks"][0]
    assert 0 <= 0.9 * 33063 * 1024 - tightest["peak_bytes"] < 16 * tightest["kv_token_bytes"] + 1

    with Server(folder, *flags) as server:
        assert server.tokens(prompt, 8) == reference_greedy(folder, prompt, 8)
        (shard,) = server.client.status().shards
        assert shard.load.total_pages * shard.load.page_size == plan["kv_tokens"]
        assert all("checking" in [phase.name for phase in rank.phases] for rank in shard.ranks)
        assert "32.3 MiB free" in server.output and "42.6 MiB free" in server.output
        assert "the sum was right" in server.output
