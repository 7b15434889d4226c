import pytest

from shoal_shard.config.settings import EngineSettings
from shoal_shard.config.sizes import FreeMemory, parse_free_memory
from shoal_shard.config.traits import CPU, CUDA
from shoal_shard.errors import LaunchError
from shoal_shard.memory.plan import Footprint, plan_launch

MIB, GIB = 2**20, 2**30


def plan(free, *, max_context=4096, traits=CUDA, runtime_bytes=0, per_context_token=0, **flags):
    """Each rank needs 1,000 MiB besides its pool, in which a token takes 1 MiB."""

    def footprints(capacity):
        table_bytes = per_context_token * capacity.context_length
        return [Footprint(900 * MIB, 10 * MIB, table_bytes, 20 * MIB, 40 * MIB, 25 * MIB, 5 * MIB, MIB)] * len(free)

    settings = EngineSettings("model", tp=len(free), **{"mem_fraction_static": 0.5} | flags)
    has = [FreeMemory("gpu", size * MIB, runtime_bytes) for size in free]
    return plan_launch(settings, max_context, footprints, has, traits)


def test_the_tightest_rank_sizes_the_pool():
    assert plan([30_000, 18_000, 90_000]).kv_tokens == 18_000 / 2 - 1000


def test_the_fraction_applies_to_what_the_runtime_leaves():
    assert plan([20_000], runtime_bytes=2000 * MIB).kv_tokens == 18_000 / 2 - 1000


def test_a_gpu_keeps_pages_beyond_its_running_requests_for_the_prefix_cache():
    assert plan([18_000], max_running_requests=1).kv_tokens == 8000


def test_the_pool_on_the_cpu_is_modest_unless_more_is_asked_for():
    assert plan([90_000], traits=CPU).kv_tokens == 2 * GIB / MIB
    assert plan([90_000], traits=CPU, context_length=4096).kv_tokens == 4096
    assert plan([90_000], traits=CPU, max_total_tokens=16_000).kv_tokens == 16_000


def test_a_default_context_is_shortened_and_says_so():
    shortened = plan([6000])
    assert shortened.fits and shortened.capacity.context_length == 2000
    assert "from the model's 4,096 tokens to 2,000" in shortened.notes[0]


def test_shortening_counts_the_memory_that_it_frees():
    assert plan([5200], per_context_token=MIB).capacity.context_length == 800


def test_a_requested_context_is_refused_with_the_shortfall():
    refused = plan([20_000, 6000], context_length=4096)
    assert [rank.shortfall_bytes for rank in refused.ranks] == [0, 2096 * MIB]
    assert "rank 1 is 2.05 GiB short" in refused.refusal


def test_room_for_a_few_tokens_is_no_fit():
    assert not plan([2100]).fits


def test_a_context_beyond_the_models_is_refused():
    with pytest.raises(LaunchError, match="4097 is beyond the model's 4,096"):
        plan([90_000], context_length=4097)


def test_a_pool_size_that_cannot_be_met_is_reported():
    assert plan([18_000], max_total_tokens=9000).notes == (
        "--max-total-tokens 9000 cannot be met: memory allows 8,000.",
    )
    assert plan([18_000], max_total_tokens=8000).notes == ()


@pytest.mark.parametrize("flags", [{"max_total_tokens": 64, "context_length": 128}, {"max_total_tokens": 8}])
def test_a_pool_limit_below_the_context_is_named(flags):
    assert "--max-total-tokens" in plan([18_000], **flags).refusal


def test_the_row_table_stays_addressable():
    flags = {"max_context": 2**20, "max_running_requests": 4096}
    assert "under 2^31" in plan([10**7], context_length=2**20, **flags).refusal
    assert 2**18 < plan([10**7], **flags).capacity.context_length < 2**19


def test_plain_kernels_on_a_gpu_say_that_graphs_are_off():
    assert "Graphs are off" in plan([18_000], plain_kernels=True).notes[0]
    _, note = plan([18_000], plain_kernels=True, enable_piecewise_cuda_graph=True).notes
    assert "--enable-piecewise-cuda-graph therefore has no effect" in note


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("33063MiB,43604MiB", (34_669_068_288, 45_722_107_904)),
        ("24GB", (24_000_000_000,) * 2),
        ("24 GiB, 24g", (25_769_803_776,) * 2),
        (".5k,7B", (512, 7)),
    ],
)
def test_sizes_are_read_as_people_write_them(text, sizes):
    assert parse_free_memory(text, 2) == sizes


@pytest.mark.parametrize("text", ["", "24", "-1g", "0g", "nan g", "1g,", "1g,1g,1g", "24 gigs", "9999999t"])
def test_a_bad_size_names_the_flag(text):
    with pytest.raises(ValueError, match="--free-memory"):
        EngineSettings("model", tp=2, free_memory=text)
