from dataclasses import replace

import torch

from shoal_kernels.interface import AttentionShape, Draws
from shoal_kernels.meta import MetaKernels
from shoal_shard.engine.recording import recording
from tests.kernels.inputs import ints, make_attention_inputs, make_batch, make_table

SHAPE = AttentionShape(4, 2, 16, 0.25, None)


def test_the_plans_kernels_run_without_contents(twin):
    twin, batch = MetaKernels(twin), make_batch("meta", decode=[5], prefill=[(3, 9)])
    queries, cache = make_attention_inputs(batch, SHAPE, torch.float32)
    out = twin.plan_attention(batch, SHAPE, cache)(queries, cache)
    assert out.shape == queries.shape
    assert twin.sample(out.flatten(1), make_table("meta", {}), Draws(batch.positions, batch.positions)).shape == (4,)


def test_a_recorded_step_reads_lengths_and_settings_again(twin):
    batch = make_batch("cpu", decode=[2, 2, 2], context=1024)
    queries, cache = make_attention_inputs(batch, SHAPE, torch.float32)
    table = make_table("cpu", *[{"temperature": 0}] * 4)

    def step(lengths):
        out = twin.plan_attention(replace(batch, kv_lengths=lengths, positions=lengths - 1), SHAPE, cache)(
            queries, cache
        )
        return out, twin.sample(out.flatten(1).clone(), table, Draws(batch.rows, lengths))

    with recording() as replay:
        got = step(batch.kv_lengths)
    table.temperature.fill_(2)
    table.top_k.fill_(20)
    batch.kv_lengths.copy_(ints([1000, 3, 40]))
    replay()
    torch.testing.assert_close(got, step(ints([1000, 3, 40])), atol=0, rtol=0)
