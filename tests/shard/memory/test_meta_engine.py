"""What a model allocates on the meta device, against what it does with real tensors."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shoal_kernels.meta import MetaKernels
from shoal_kernels.plain import PlainKernels
from shoal_shard.config.capacity import Capacity
from shoal_shard.device.cache import allocate
from shoal_shard.layers.loader import load_dummy
from shoal_shard.memory.tracker import META, MemoryTracker
from shoal_shard.parallel.group import Group, Layout
from tests.support.checkpoints import ABSENT, CONFIGS, write_config
from tests.support.forward import TOKENS, build, empty_kv, make_step, plan_step, step_tensors
from tests.support.quantized import fp8, gptq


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


def tracked(folder, shard, pod, counts):
    """The peaks of a pass and of its logits, without the kernels' scratch memory and with groups that have no peers."""
    kernels = MetaKernels(metered_kernels(Meter()))
    model = build(folder, Layout(Group(0, shard), Group(0, pod)), device="meta", kernels=kernels)
    (kv,) = allocate([model.caches], Capacity(128, 1, 1, 16, ()), 0, kernels, META)
    token_ids, slots, batch = step_tensors(TOKENS, 0)
    step = plan_step(token_ids.to(META), slots, batch, kv, counts)
    with MemoryTracker() as forward:
        hidden = model(step)
    with MemoryTracker() as logits:
        model.logits(hidden)
    return forward.peak_bytes, logits.peak_bytes


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v2", "deepseek_v3"])
@pytest.mark.parametrize("quantization", [ABSENT, gptq(desc_act=True), fp8()])
@pytest.mark.parametrize(("shard", "pod", "counts"), [(1, 1, (70,)), (2, 4, (70, 300))])
def test_the_meta_device_bounds_experts_and_latents(small_model, tmp_path, family, quantization, shard, pod, counts):
    meter, folder = Meter(), write_config(tmp_path, small_model(family), quantization_config=quantization)
    model = build(folder, Layout(Alone(0, shard), Alone(0, pod)), kernels=metered_kernels(meter))
    load_dummy(model)
    step = make_step(TOKENS, 0, empty_kv(model), counts)
    with meter:
        model(step)
    forward_bytes, _ = tracked(folder, shard, pod, counts)
    assert meter.peak_bytes - 64 <= forward_bytes <= 1.05 * meter.peak_bytes


@pytest.mark.parametrize("intermediate_size", [64, 896])
@pytest.mark.parametrize(("shard", "pod", "counts"), [(1, 1, (70,)), (4, 4, (70,)), (2, 4, (70, 300))])
def test_the_meta_device_bounds_a_forward_pass_closely(tmp_path, intermediate_size, shard, pod, counts):
    sizes = {"hidden_size": 256, "head_dim": 32, "num_hidden_layers": 2, "vocab_size": 5003}
    write_config(tmp_path, CONFIGS / "qwen3-0.6b", intermediate_size=intermediate_size, **sizes)
    meter = Meter()
    model = build(tmp_path, Layout(Alone(0, shard), Alone(0, pod)), kernels=metered_kernels(meter))
    load_dummy(model)
    step = make_step(TOKENS, 0, empty_kv(model), counts)
    with meter:
        hidden = model(step)
    forward_bytes, logits_bytes = tracked(tmp_path, shard, pod, counts)
    plan_bytes = 64  # page numbers, which belong to the kernels' workspace
    assert meter.peak_bytes - plan_bytes <= forward_bytes <= 1.05 * meter.peak_bytes

    with Meter() as meter:
        model.logits(hidden)
    assert meter.peak_bytes == logits_bytes
