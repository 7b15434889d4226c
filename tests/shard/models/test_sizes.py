import subprocess
import sys
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shoal_kernels.plain import PlainKernels
from shoal_shard.checkpoint.config import ARCHITECTURES, NEXTN
from shoal_shard.errors import LaunchError
from shoal_shard.layers.loader import load_dummy
from shoal_shard.models.registry import BUILDERS
from shoal_shard.parallel.group import Group, Layout
from tests.support.checkpoints import ABSENT, CONFIGS, write_config
from tests.support.forward import TOKENS, build, empty_kv, kv_token_bytes, make_step, rank_layout
from tests.support.quantized import fp8, gptq

ROPE_TABLE_BYTES = 128 * 128 * 4


@pytest.mark.parametrize(
    ("name", "parameters", "token_bytes"),
    [
        ("qwen3-0.6b", 596_049_920, 114_688),
        ("qwen3-8b", 8_190_735_360, 147_456),
        ("llama-3.1-8b", 8_030_261_248, 131_072),
        ("qwen2.5-72b-gptq-int4", 72_957_861_888, 327_680),
        ("mixtral-8x7b", 46_702_792_704, 131_072),
        ("qwen3-30b-a3b", 30_532_122_624, 98_304),
    ],
)
def test_published_models_have_their_published_sizes(tmp_path, name, parameters, token_bytes):
    folder = write_config(tmp_path, CONFIGS / name, quantization_config=ABSENT)
    model = build(folder, dtype=torch.bfloat16, device="meta")
    assert model.weight_bytes == 2 * parameters + ROPE_TABLE_BYTES
    assert kv_token_bytes(model) == token_bytes
    quarter = build(folder, rank_layout(3, 4), dtype=torch.bfloat16, device="meta")
    assert quarter.weight_bytes == pytest.approx(parameters / 2, rel=2e-3)
    assert kv_token_bytes(quarter) == token_bytes / 4


@pytest.mark.parametrize(
    ("name", "parameters", "token_bytes", "scale"),
    [("deepseek-r1", 671_026_419_200, 70_272, 0.135234), ("deepseek-v2-lite", 15_706_484_224, 31_104, 0.114721)],
)
def test_published_latent_models_have_their_published_sizes(tmp_path, name, parameters, token_bytes, scale):
    folder = write_config(tmp_path, CONFIGS / name, quantization_config=ABSENT)
    assert sum(each.numel() for each in build(folder, device="meta").parameters()) == parameters
    for layout in (rank_layout(0, 1), rank_layout(15, 16)):
        model = build(CONFIGS / name, layout, dtype=torch.bfloat16, device="meta")
        assert kv_token_bytes(model) == token_bytes
        assert model.caches[0].attention.scale == pytest.approx(scale, abs=1e-6)


@pytest.mark.parametrize(("name", "stored_bytes"), [("qwen2.5-72b-gptq-int4", 41.6e9), ("deepseek-r1", 673e9)])
def test_quantized_weights_stay_about_as_small_as_their_files(name, stored_bytes):
    model = build(CONFIGS / name, dtype=torch.bfloat16, device="meta")
    assert model.weight_bytes == pytest.approx(stored_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("name", "ep_size", "message"),
    [("mixtral-8x7b", 16, "Use one of 1, 2, 4, 8"), ("mixtral-8x7b", 3, "Use one of"), ("qwen3-8b", 2, "has none")],
)
def test_experts_that_cannot_be_divided_are_refused(name, ep_size, message):
    with pytest.raises(LaunchError, match=f"--ep-size {ep_size} .*{message}"):
        build(CONFIGS / name, rank_layout(0, 16), device="meta", ep_size=ep_size)


def test_every_architecture_that_is_read_can_be_built():
    assert BUILDERS.keys() == ARCHITECTURES.keys() - {NEXTN}


def test_more_ranks_than_heads_are_refused():
    with pytest.raises(LaunchError, match="1 to 16 ranks"):
        build(CONFIGS / "qwen3-0.6b", rank_layout(0, 32), device="meta")


def test_building_imports_neither_transformers_nor_the_compiler():
    script = f"""
import sys, pathlib, torch
from shoal_shard.checkpoint import config
from shoal_shard.layers import loader
from shoal_shard.checkpoint import locate
from shoal_shard.layers.parts import Parts
from shoal_shard.models.registry import build_model
from shoal_shard.parallel.group import Layout
parts = Parts(None, Layout(), torch.bfloat16, torch.device("meta"), 4096)
build_model(config.read_config(pathlib.Path({str(CONFIGS / "deepseek-r1")!r})), parts).weight_bytes
print(sorted({{"transformers", "torch._dynamo", "huggingface_hub"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


class Meter(TorchDispatchMode):
    """The peak of the bytes allocated inside it, leaving out what a kernel frees before it returns."""

    def __init__(self):
        super().__init__()
        self.live = weakref.WeakSet()
        self.peak_bytes = 0
        self.in_kernel = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        def storages(values):
            return {value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)}

        result = operation(*args, **kwargs or {})
        self.live |= storages(result) - storages((args, kwargs))
        self.measure()
        return result

    def measure(self):
        if not self.in_kernel:
            self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self.live))

    def around(self, kernel):
        def call(*args):
            self.in_kernel = True
            result = kernel(*args)
            self.in_kernel = False
            self.measure()
            return self.around(result) if callable(result) else result

        return call


class Alone(Group):
    """Allocates as a real group does, without peers."""

    def all_reduce(self, x):
        return x

    def all_gather(self, x):
        return x.repeat_interleave(self.size, dim=0, output_size=self.size * len(x))


def metered_kernels(meter):
    """Kernels whose scratch memory is neither seen by the meter nor asked for."""
    kernels = PlainKernels()
    for name in dir(kernels):
        if name.endswith("workspace_bytes"):
            setattr(kernels, name, lambda *_: 0)
        elif not name.startswith("_") and callable(getattr(kernels, name)):
            setattr(kernels, name, meter.around(getattr(kernels, name)))
    return kernels


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v2", "deepseek_v3"])
@pytest.mark.parametrize("quantization", [ABSENT, gptq(desc_act=True), fp8()])
@pytest.mark.parametrize(("shard", "pod", "counts"), [(1, 1, (70,)), (2, 4, (70, 300))])
def test_activation_bytes_bound_experts_and_latents(small_model, tmp_path, family, quantization, shard, pod, counts):
    meter, folder = Meter(), write_config(tmp_path, small_model(family), quantization_config=quantization)
    model = build(folder, Layout(Alone(0, shard), Alone(0, pod)), kernels=metered_kernels(meter))
    load_dummy(model)
    step = make_step(TOKENS, 0, empty_kv(model), counts)
    with meter:
        model(step)
    assert meter.peak_bytes - 64 <= model.activation_bytes(70, sum(counts)) <= 1.5 * meter.peak_bytes


@pytest.mark.parametrize("intermediate_size", [64, 896])
@pytest.mark.parametrize(("shard", "pod", "counts"), [(1, 1, (70,)), (4, 4, (70,)), (2, 4, (70, 300))])
def test_activation_bytes_bound_a_forward_pass_closely(tmp_path, intermediate_size, shard, pod, counts):
    sizes = {"hidden_size": 256, "head_dim": 32, "num_hidden_layers": 2, "vocab_size": 5003}
    write_config(tmp_path, CONFIGS / "qwen3-0.6b", intermediate_size=intermediate_size, **sizes)
    meter = Meter()
    model = build(tmp_path, Layout(Alone(0, shard), Alone(0, pod)), kernels=metered_kernels(meter))
    load_dummy(model)
    step = make_step(TOKENS, 0, empty_kv(model), counts)
    with meter:
        hidden = model(step)
    plan_bytes = 64  # page numbers, which belong to the kernels' workspace
    assert meter.peak_bytes - plan_bytes <= model.activation_bytes(70, sum(counts)) <= 1.25 * meter.peak_bytes

    with Meter() as meter:
        model.logits(hidden)
    assert meter.peak_bytes == model.logits_bytes(70)
