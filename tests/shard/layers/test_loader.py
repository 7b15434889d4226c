import json
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal_kernels.plain import PlainKernels
from shoal_shard.errors import LaunchError
from shoal_shard.layers.loader import load_dummy, load_weights
from shoal_shard.layers.slices import slices_of
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.forward import (
    TOKENS,
    assert_matches_reference,
    build,
    chunked_logits,
    empty_kv,
    load,
    make_step,
    rank_layout,
)
from tests.support.models import reference_logits, save_small_model

EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"
SECOND_FILE = "model-00002-of-00002.safetensors"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return save_small_model("llama", tmp_path_factory.mktemp("clean"), mlp_bias=True)


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "a copy")


def edit_tensors(folder, changes):
    """`changes` maps the stored tensors to those that replace or join them; None removes one."""
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in (tensors | changes(tensors)).items() if tensor is not None}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def split_in_two(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def assert_answers_as(clean, folder):
    assert_matches_reference(chunked_logits(load(folder)), reference_logits(clean, TOKENS))


def assert_refused_unread(folder, message, rank=0):
    reports = []
    with pytest.raises(LaunchError, match=message):
        load_weights(build(folder, rank_layout(rank, 2)), folder, lambda *report: reports.append(report))
    assert reports == []


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(lambda stored: {HEAD: stored[EMBEDDING]}, id="tied head stored too"),
        pytest.param(lambda stored: {HEAD: stored[EMBEDDING], EMBEDDING: None}, id="tied head stored alone"),
        pytest.param(lambda _: {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}, id="old buffer"),
        pytest.param(lambda stored: {UP: stored[UP].double()}, id="mixed precision"),
    ],
)
def test_harmless_differences_in_the_tensors(clean, folder, changes):
    edit_tensors(folder, changes)
    assert_answers_as(clean, folder)


@pytest.mark.parametrize("indexed", [True, False])
def test_several_files_beside_a_consolidated_one(clean, folder, indexed):
    split_in_two(folder)
    save_file({"output.weight": torch.ones(3)}, folder / "consolidated.safetensors")
    if not indexed:
        (folder / "model.safetensors.index.json").unlink()
    assert_answers_as(clean, folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"{UP} is missing"),
        ({"model.layers.0.mlp.down_proj.bias": None}, "down_proj.bias is missing"),
        ({UP: torch.ones(137, 96)}, rf"{UP} in model.safetensors has the shape \[137, 96\].* \[136, 96\]"),
        ({HEAD: torch.ones(3, 96)}, f"{HEAD} in model.safetensors has the shape"),
        ({UP: torch.ones(136, 96, dtype=torch.float8_e4m3fn)}, f"{UP} in model.safetensors has the type F8_E4M3"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(96)}, "q_proj.bias in model.safetensors is unexpected"),
        ({f"extra.{index}": torch.ones(1) for index in range(50)}, "and 45 more"),
    ],
)
def test_every_rank_refuses_a_wrong_tensor_before_reading(folder, changes, message):
    edit_tensors(folder, lambda _: changes)
    for rank in (0, 1):
        assert_refused_unread(folder, message, rank)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "is truncated"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "is a Git LFS pointer"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), "is a link to a file that is missing"),
    ],
)
def test_a_damaged_file_is_refused_before_reading(folder, damage, message):
    split_in_two(folder)
    damage(folder / SECOND_FILE)
    assert_refused_unread(folder, f"{SECOND_FILE} {message}")


def test_a_tensor_in_two_files_is_refused(folder):
    split_in_two(folder)
    shutil.copy(folder / SECOND_FILE, folder / "model-00001-of-00002.safetensors")
    assert_refused_unread(folder, f"stored twice.*{SECOND_FILE}")


@pytest.mark.parametrize("weight_map", [None, {UP: 3}, {UP: "../other.safetensors"}])
def test_a_bad_index_is_refused(folder, weight_map):
    split_in_two(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_refused_unread(folder, r"index\.json: `weight_map`")


def test_a_stored_head_that_contradicts_the_tie_is_refused(folder):
    edit_tensors(folder, lambda stored: {HEAD: stored[EMBEDDING] + 1})
    with pytest.raises(LaunchError, match=f"{HEAD} .* differs .*`tie_word_embeddings`"):
        load(folder)


def test_loading_reports_progress_and_holds_little_of_the_file(tmp_path):
    write_config(tmp_path, CONFIGS / "qwen3-0.6b", num_hidden_layers=10, vocab_size=512)
    model = build(tmp_path, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.fill_(1)
    save_file({piece.name: piece.target.clone() for piece in slices_of(model)}, tmp_path / "model.safetensors")
    file_bytes, process, reports = (tmp_path / "model.safetensors").stat().st_size, psutil.Process(), []
    before_bytes = process.memory_info().rss
    load_weights(model, tmp_path, lambda done, total: reports.append((done, total, process.memory_info().rss)))
    (tmp_path / "model.safetensors").unlink()
    done, totals, resident = zip(*reports, strict=True)
    assert list(done) == sorted(set(done))
    assert (done[0], {done[-1]}) == (0, set(totals))
    assert done[-1] == pytest.approx(file_bytes, rel=1e-3)
    assert max(resident) - before_bytes < file_bytes / 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dummy_weights_keep_a_deep_model_in_range(clean, tmp_path, dtype):
    model = build(write_config(tmp_path, clean, num_hidden_layers=80), dtype=dtype)
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    load_dummy(model)
    assert 0.5 < chunked_logits(model, TOKENS[:34]).float().std() < 2


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "deepseek-r1"])
def test_dummy_weights_spread_tokens_over_the_experts_of_every_layer(tmp_path, name):
    chosen = []

    class Watching(PlainKernels):
        def experts_mlp(self, x, experts, ids, shares):
            chosen.append(ids)
            return super().experts_mlp(x, experts, ids, shares)

    sizes = {"hidden_size": 256, "intermediate_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 4}
    sizes |= {"num_experts": 32, "n_routed_experts": 32, "num_experts_per_tok": 4, "num_key_value_heads": 4}
    sizes |= {"vocab_size": 503, "num_hidden_layers": 24, "q_lora_rank": 64, "kv_lora_rank": 64}
    model = build(write_config(tmp_path, CONFIGS / name, **sizes), kernels=Watching())
    load_dummy(model)
    model(make_step(list(range(128)), 0, empty_kv(model)))
    loads = torch.stack([ids.flatten().bincount(minlength=32) for ids in chosen])  # 16 each would be even
    assert loads.min() > 0
    assert loads.max() < 3 * 16


def test_dummy_weights_agree_wherever_ranks_hold_the_same_block(clean):
    models = [build(clean, rank_layout(rank, 4)) for rank in (0, 1)]  # these two share a KV head
    for model in models:
        load_dummy(model)
    pairs = list(zip(*map(slices_of, models), strict=True))
    equal = {first.name for first, second in pairs if torch.equal(first.target, second.target)}
    assert equal == {
        first.name for first, _ in pairs if first.name.split(".")[-2].endswith(("norm", "k_proj", "v_proj"))
    }
