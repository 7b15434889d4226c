import json
import logging
from dataclasses import astuple, replace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal_cli.main import main
from shoal_kernels.cpu.kernels import CpuKernels
from shoal_kernels.matrix import Fp8Matrix, Int4Matrix
from shoal_shard.config.capacity import resolve_capacity
from shoal_shard.config.settings import EngineSettings
from shoal_shard.config.traits import CUDA
from shoal_shard.engine import graphs
from shoal_shard.engine.backend import backend_for
from shoal_shard.memory.footprint import RankSizer, meta_parts
from shoal_shard.models.registry import build_model, read_config
from shoal_shard.parallel.group import Group, Layout
from shoal_shard.parallel.world import World
from shoal_shard.proof.findings import ProofError, Result, remedy
from shoal_shard.proof.trials import Samples, proof_bytes
from shoal_shard.rank import startup
from tests.support.checkpoints import CONFIGS, write_toy
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.quantized import fp8, gptq, save_quantized

SMALL = {"load_format": "dummy", "max_running_requests": 2, "chunked_prefill_size": 16, "context_length": 64}


@pytest.fixture
def toy(tmp_path):
    return write_toy(tmp_path / "toy")


@pytest.fixture(autouse=True)
def proofs(tmp_path, monkeypatch):
    """No proof has passed. The C library that earlier tests have built is still at hand."""
    monkeypatch.setattr("shoal_shard.host.record.cache_folder", lambda: tmp_path)
    return tmp_path / "proofs"


@pytest.fixture
def wrong_swiglu(monkeypatch):
    right = CpuKernels.swiglu
    monkeypatch.setattr(CpuKernels, "swiglu", lambda self, x: right(self, x) * 1.1)


def proves(folder, device="cpu", **flags):
    return LocalShard(folder, device, **SMALL | {"dtype": "float32"} | flags).engine.proof.due


def test_a_pass_is_kept_until_anything_that_it_depends_on_changes(toy, tmp_path, monkeypatch):
    assert proves(toy) and not proves(toy) and not proves(toy, max_queued_requests=1)
    for flags in {"dtype": "bfloat16"}, {"plain_ops": ("rope",)}, {"page_size": 4}, {"kv_cache_dtype": "fp8"}:
        assert proves(toy, **flags)
    assert proves(write_toy(tmp_path / "wider", intermediate_size=136))
    sources = "shoal_shard.engine.backend.source_digest", "shoal_shard.host.record.source_digest"
    for name in *sources, "shoal_kernels.cpu.processor.name":
        monkeypatch.setattr(name, lambda *_: "another")
        assert proves(toy)


@pytest.mark.parametrize("damage", [b"", b"\xff{", b'{"version": 2}'])
def test_a_damaged_pass_is_named_and_made_anew(toy, proofs, caplog, damage):
    proves(toy)
    (file,) = proofs.iterdir()
    assert json.loads(whole := file.read_bytes())["version"] == 2
    file.write_bytes(damage)
    assert proves(toy) and f"{file}, is damaged" in caplog.text
    assert file.read_bytes() == whole


def test_a_cache_that_cannot_be_written_does_not_stop_the_start(toy, proofs, caplog):
    proofs.touch()
    assert proves(toy) and "cannot be written" in caplog.text


def test_a_mismatch_stops_the_start_before_the_weights_load_and_is_never_kept(toy, proofs, wrong_swiglu, monkeypatch):
    monkeypatch.setattr(startup, "fill_weights", Mock(side_effect=AssertionError))
    with pytest.raises(ProofError) as caught:
        proves(toy, plain_ops=("rope",))
    for part in "swiglu: It differs from its plain twin by 10.0", "5 tokens of 128; float32; rank 0 on cpu (":
        assert part in str(caught.value)
    assert "add --plain-ops rope swiglu\n" in str(caught.value) and not proofs.exists()


@pytest.mark.parametrize(("method", "op"), [("rope_and_store", "rope"), ("sample", "sampling")])
def test_a_kernel_that_raises_is_named_with_its_whole_error(toy, monkeypatch, method, op):
    """Sampling is compiled before the trials, in a thread."""
    monkeypatch.setattr(CpuKernels, method, Mock(side_effect=RuntimeError("ptxas failed:\nline 7")))
    with pytest.raises(ProofError, match=rf"(?s){op}: It raised RuntimeError: ptxas failed:\nline 7.*--plain-ops {op}"):
        proves(toy)


def test_a_product_that_takes_a_neighbours_fp8_scale_is_not_taken_for_rounding(tmp_path, monkeypatch):
    right = CpuKernels.linear

    def linear(self, x, matrix, bias):
        if isinstance(matrix, Fp8Matrix) and len(x) > 16:  # where the tolerance is that of FP8 activations
            matrix = replace(matrix, scales=matrix.scales.roll(1, -1))
        return right(self, x, matrix, bias)

    monkeypatch.setattr(CpuKernels, "linear", linear)
    monkeypatch.setattr(CpuKernels, "hold", lambda self, matrix: matrix)  # in rows, as a GPU has it
    toy = write_toy(tmp_path / "toy", hidden_size=1024, quantization_config=fp8())
    with pytest.raises(ProofError, match=r"linear: It differs .* explains 15.0%"):
        proves(toy, dtype="bfloat16", chunked_prefill_size=32)


def test_a_matrix_that_turns_out_to_have_unequal_groups_is_tried_once_it_is_loaded(small_model, tmp_path, monkeypatch):
    folder, _ = save_quantized(small_model("llama", num_hidden_layers=1), tmp_path, gptq(32, desc_act=True))
    right = CpuKernels.linear

    def linear(self, x, matrix, bias):
        return right(self, x, matrix, bias) * (1 + (isinstance(matrix, Int4Matrix) and matrix.order is None))

    monkeypatch.setattr(CpuKernels, "linear", linear)
    assert proves(folder, load_format="auto")
    stored = load_file(file := folder / "model.safetensors")
    stored["model.layers.0.mlp.down_proj.g_idx"][:8] = 0
    save_file(stored, file)
    with pytest.raises(ProofError, match=r"linear: It differs .* in act-order"):
        proves(folder, load_format="auto")


def test_a_kernel_that_gives_nan_is_said_to(toy, monkeypatch):
    monkeypatch.setattr(CpuKernels, "rms_norm", lambda _, x, *__: x * torch.nan)
    with pytest.raises(ProofError, match="norm: It gives NaN"):
        proves(toy)


def test_a_peers_mismatch_stops_a_rank_whose_own_kernels_are_right(toy, proofs, monkeypatch):
    theirs = [astuple(Result("linear", "3 tokens", "float32", "rank 1 on cuda:1 (H100)", 0.5, 0.002))]
    own = World.exchange
    monkeypatch.setattr(World, "exchange", lambda self, value: own(self, value) + [theirs] * (value == []))
    with pytest.raises(ProofError, match=r"(?s)by 50.00%.*rank 1 on cuda:1 \(H100\).*--plain-ops linear"):
        proves(toy)
    assert not proofs.exists()


def test_the_weights_that_the_trials_overwrote_are_the_checkpoints_afterwards(small_model):
    proven, cached = (LocalShard(small_model("deepseek_v3"), context_length=32) for _ in range(2))
    assert proven.engine.proof.due and not cached.engine.proof.due
    first, second = (shard.run(request(random_prompt(9), 8, logprobs=True))[0] for shard in (proven, cached))
    assert (first.tokens, first.scores) == (second.tokens, second.scores)


@pytest.mark.parametrize(
    ("flags", "ops", "advice"),
    [
        ({}, ["flashinfer"], "--attention-backend triton"),
        (
            {"attention_backend": "flashinfer"},
            ["flashinfer", "attention"],
            "--plain-ops attention and leave out --attention-backend flashinfer",
        ),
        (
            {"enable_piecewise_cuda_graph": True},
            ["graphs"],
            "--disable-cuda-graph and leave out --enable-piecewise-cuda-graph",
        ),
        ({}, ["piecewise"], "--disable-piecewise-cuda-graph"),
    ],
)
def test_the_advice_never_contradicts_a_flag_that_was_given(flags, ops, advice):
    assert remedy(EngineSettings("model", **flags), ops) == advice


def test_doctor_gives_a_row_for_each_operation(toy, wrong_swiglu, capsys):
    flags = ["doctor", "--kernels", "--device", "cpu", "--tp", "2", "--model-path", str(toy)]
    assert main(flags) == 1
    rows = capsys.readouterr().out.partition("\nKernels\n")[2].splitlines()
    assert sorted(row.split()[:2] for row in rows) == [
        ["error", "swiglu:"],
        *(["ok", f"{op}:"] for op in ("attention", "linear", "norm", "rope", "sampling")),
    ]
    assert rows[-1].endswith("Add --plain-ops swiglu")
    assert main([*flags, "--plain-ops", "swiglu"]) == 0
    assert main(flags[:2]) == 2 and "--kernels needs --model-path" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("deepseek-r1", {"tp": 16}),
        ("deepseek-r1", {"tp": 16, "dp": 4, "enable_dp_attention": True, "max_running_requests": 128}),
        ("qwen2.5-72b-gptq-int4", {"tp": 2}),
    ],
)
def test_the_trials_of_large_models_fit_in_the_room_of_a_step(model, flags):
    settings, config = EngineSettings(model, context_length=8192, **flags), read_config(CONFIGS / model)
    config = replace(config, num_hidden_layers=4)
    layout = Layout(Group(0, settings.topology.shard_ranks), Group(0, settings.topology.tp))
    parts = meta_parts(settings, config, layout, backend_for("cuda"))
    capacity = resolve_capacity(settings, 8192, CUDA)
    need = RankSizer(config, None, parts, CUDA).footprint(capacity)
    assert 0 < proof_bytes(Samples([build_model(config, parts)]), parts, capacity) < need.activation_bytes


LATENT = {"kv_lora_rank": 64, "q_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
LATENT |= {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 0, "quantization_config": fp8()}
TREES = {"speculative_eagle_topk": 2, "speculative_num_steps": 2}
LAUNCHES = {
    "fused, chained, FlashInfer, piecewise": (
        ("qwen3-0.6b", {}),
        {"enable_fused_projections": True, "enable_dependent_launch": True, "enable_piecewise_cuda_graph": True}
        | {"attention_backend": "flashinfer"},
        {"norm-linear", "flashinfer", "piecewise"},
    ),
    "act-order, an FP8 cache, n-gram trees": (
        ("qwen3-0.6b", {"quantization_config": gptq(32, desc_act=True)}),
        {"kv_cache_dtype": "fp8", "speculative_algorithm": "NGRAM", **TREES},
        {"ngram"},
    ),
    "latent attention, FP8 experts, NextN trees": (
        ("deepseek-r1", LATENT),
        {"speculative_algorithm": "NEXTN", **TREES},
        {"routing", "experts"},
    ),
}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", LAUNCHES)
def test_right_kernels_in_bfloat16_stay_well_inside_their_tolerances_and_the_plan(tmp_path, name):
    (base, changes), flags, more_ops = LAUNCHES[name]
    if flags.get("enable_dependent_launch") and torch.cuda.get_device_capability() < (9, 0):
        flags = flags | {"enable_dependent_launch": False}
    engine = LocalShard(write_toy(tmp_path / "toy", base, **changes), "cuda", dtype="bfloat16", **SMALL, **flags).engine
    results = engine.proof.results
    assert {each.op for each in results} == {
        *["norm", "swiglu", "rope", "attention", "linear", "sampling", "graphs"],
        *more_ops,
    }
    assert [each for each in results if each.error > each.tolerance / 2] == []
    assert engine.peak_bytes <= engine.plan.ranks[0].peak_bytes


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("stage", ["forward", "settle"])
def test_a_graph_that_does_not_do_its_work_stops_the_start(toy, monkeypatch, stage):
    capture, calls = graphs._GraphCapture.__call__, []

    def capture_but_one(self, work):
        calls.append(work)
        replay = capture(self, work)
        # A bucket's captures are the forward pass, settling alone, and sampling with settling.
        return (lambda: None) if len(calls) % 3 == {"forward": 1, "settle": 0}[stage] else replay

    monkeypatch.setattr(graphs._GraphCapture, "__call__", capture_but_one)
    with pytest.raises(ProofError, match=r"(?s)graphs: It differs from an eager step.*add --disable-cuda-graph"):
        proves(toy, "cuda")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("ops", "graphs"), [("norm swiglu rope linear routing", True), ("attention experts sampling", False)]
)
def test_swapped_operations_give_the_same_tokens_and_keep_graphs_where_they_can(small_model, caplog, ops, graphs):
    caplog.set_level(logging.INFO)
    folder, sizes = small_model("deepseek_v3", num_hidden_layers=2), {"context_length": 32, "max_running_requests": 1}
    shards = (
        LocalShard(folder, **sizes),
        LocalShard(folder, "cuda", dtype="float32", plain_ops=(*ops.split(),), **sizes),
    )
    want, got = (shard.run(request(random_prompt(9), 4))[0].tokens for shard in shards)
    assert got == want and bool(shards[1].engine.plan.capacity.buckets) == graphs
    assert (f"Graphs are off, because --plain-ops {ops}" in caplog.text) != graphs
