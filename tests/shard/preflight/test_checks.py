import logging
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from shoal_shard.config.settings import EngineSettings
from shoal_shard.errors import LaunchError
from shoal_shard.parallel.group import Group
from shoal_shard.preflight import node, rank
from shoal_shard.preflight.devices import AllReduce, Card, check_all_reduce, check_card, nccl_transports
from shoal_shard.preflight.facts import TorchBuild, gather_host_facts
from shoal_shard.preflight.findings import Finding, enforce
from shoal_shard.preflight.host import check_host
from tests.support.nvml import GIB, FakeCard, fake_nvml


@pytest.fixture
def facts(monkeypatch):
    """A sound host with two GPUs, driver 535 and a CUDA 12.6 torch."""
    fake_nvml(monkeypatch, FakeCard("GPU-a", GIB), FakeCard("GPU-b", GIB))
    sound = {"c_compiler": "gcc", "python_headers": True, "flashinfer": False, "cache_writable": True}
    limits = {"shm_free_bytes": GIB, "open_files": 65536, "python_is_final": True}
    return replace(gather_host_facts(), torch=TorchBuild("2.13.0+cu126", (12, 6)), **sound, **limits)


def problems(facts, **flags):
    return [finding for finding in check_host(facts, EngineSettings("model", tp=2, **flags)) if finding.level != "ok"]


def test_an_older_driver_of_the_same_major_version_is_fine(facts):
    assert facts.driver.cuda == (12, 2) and problems(facts) == []


def test_torchs_build_is_read_without_importing_it():
    build = gather_host_facts().torch
    assert build.version == torch.__version__
    assert build.cuda == (torch.version.cuda and tuple(map(int, torch.version.cuda.split(".")[:2])))


@pytest.mark.parametrize(
    ("change", "level", "remedy"),
    [
        ({"python": "3.11.0rc1", "python_is_final": False}, "error", "final release"),
        ({"torch": TorchBuild("2.13.0", (13, 0))}, "error", "torch==2.13.0 --index-url https://download.pytorch.org"),
        ({"torch": TorchBuild("2.13.0", (13, 0))}, "error", "/whl/cu126`, or update the driver to 580"),
        ({"torch": TorchBuild("2.13.0+cpu", None)}, "warning", "torch==2.13.0 --index-url"),
        ({"c_compiler": None}, "error", "set CC"),
        ({"python_headers": False}, "error", "python3-dev"),
        ({"cache_writable": False}, "error", "XDG_CACHE_HOME"),
        ({"shm_free_bytes": 64 * 2**20}, "warning", "--shm-size"),
        ({"open_files": 1024}, "warning", "ulimit -n"),
    ],
)
def test_each_fault_of_a_host_is_found_with_its_remedy(facts, change, level, remedy):
    (finding,) = problems(replace(facts, **change))
    assert finding.level == level and remedy in finding.remedy


def test_flashinfer_and_nvcc_are_looked_for_only_when_asked_for(facts):
    without_nvcc = replace(facts, flashinfer=True, nvcc=None)
    assert problems(without_nvcc) == []
    (finding,) = problems(without_nvcc, attention_backend="flashinfer")
    assert finding.level == "warning" and "CUDA_HOME" in finding.remedy
    (finding,) = problems(facts, attention_backend="flashinfer")
    assert finding.level == "error" and "gpu extra" in finding.remedy


def test_what_a_launch_does_not_use_cannot_stop_it(facts):
    assert problems(replace(facts, c_compiler=None), plain_kernels=True) == []
    assert problems(replace(facts, torch=TorchBuild("2.13.0", (13, 0)), shm_free_bytes=0), device="cpu") == []


def test_errors_stop_a_launch_together_and_warnings_do_not(caplog):
    warning = Finding("Files", "warning", "Few.", "Raise it.")
    with caplog.at_level(logging.WARNING):
        enforce([warning, Finding("Python", "ok", "Fine.")])
    assert caplog.messages == ["Files: Few. Raise it."]
    with pytest.raises(LaunchError, match=r"A: Bad\. Mend it\.\n  B: Bad\. Mend it\."):
        enforce([warning, *(Finding(name, "error", "Bad.", "Mend it.") for name in "AB")])


@pytest.mark.parametrize(
    ("capability", "dtype", "plain", "remedy"),
    [
        ((8, 9), "bfloat16", False, ""),
        ((7, 5), "float16", True, ""),
        ((7, 5), "bfloat16", False, "Use --dtype float16 --plain-kernels."),
        ((12, 0), "bfloat16", False, "Install a build of torch for this card, from pytorch.org."),
    ],
)
def test_a_card_is_held_against_dtype_and_kernels(capability, dtype, plain, remedy):
    card = Card("card", capability, ("sm_75", "sm_80", "sm_86", "sm_90a", "sm_100"))
    assert check_card(card, dtype, plain_kernels=plain, dependent_launch=False).remedy == remedy


@pytest.mark.parametrize(
    ("capability", "remedy"),
    [
        ((7, 5), "Use --plain-kernels. Leave out --enable-dependent-launch."),
        ((8, 9), "Leave out --enable-dependent-launch."),
        ((9, 0), ""),
        ((12, 0), ""),
    ],
)
def test_dependent_launch_is_refused_on_a_card_before_hopper(monkeypatch, capability, remedy):
    answers = {"get_device_name": "card", "get_device_capability": capability, "get_arch_list": ["compute_75"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=answer))
    settings = EngineSettings("model", enable_dependent_launch=True)
    (finding,) = rank.check_device(settings.kernels, torch.device("cuda", 0), "float16")
    assert (finding.level, finding.remedy) == ("error" if remedy else "ok", remedy)
    assert ("9.0 (Hopper) is needed" in finding.fact) == bool(remedy)


def test_dependent_launch_is_refused_where_the_drivers_graphs_cannot_hold_it(facts):
    (finding,) = problems(facts, enable_dependent_launch=True)
    assert finding.level == "error" and "CUDA 12.2, and 12.3 is needed" in finding.fact and "545" in finding.remedy
    assert problems(replace(facts, driver=replace(facts.driver, cuda=(12, 3))), enable_dependent_launch=True) == []
    assert problems(facts, enable_dependent_launch=True, disable_cuda_graph=True) == []
    assert problems(facts, enable_dependent_launch=True, device="cpu") == []


@pytest.mark.parametrize("outcome", [[[2, ["cuda:0 to cuda:1 changed the data"]]], ChildProcessError("hung")])
def test_a_failed_peer_copy_is_refused_or_turns_peer_access_off(monkeypatch, facts, outcome):
    monkeypatch.setattr(node, "gather_host_facts", lambda: facts)
    monkeypatch.setattr(node, "_probe", Mock(side_effect=[outcome] * 2))
    with pytest.raises(LaunchError, match="--enable-p2p-check"):
        node.preflight(EngineSettings("model", tp=2))
    settings = node.preflight(EngineSettings("model", tp=2, enable_p2p_check=True))

    environment, at_join = {}, []
    world = Mock(layout=Mock(pod=Group()))
    monkeypatch.setattr(rank.os, "environ", environment)
    monkeypatch.setattr(rank, "join_world", lambda *_: at_join.append(dict(environment)) or world)
    rank.join_and_check(EngineSettings.from_json(settings.to_json()).topology, 1, torch.device("cpu"), None)
    monkeypatch.undo()
    assert at_join == [{"NCCL_P2P_DISABLE": "1"}]


def test_a_wrong_sum_is_an_error():
    class Lossy(Group):
        def all_gather(self, x):
            return x

        def all_reduce(self, x):
            total = 3 * x
            total[5:12] = 0
            return total

    duration_s, wrong = rank.time_all_reduce(Lossy(0, 2), torch.device("cpu"))
    finding = check_all_reduce(AllReduce(2, 4, duration_s, wrong, ("P2P",)), nodes=1, infiniband=())
    assert finding.level == "error" and "7 sums were wrong" in finding.fact


def test_sockets_are_a_warning_only_between_nodes_with_infiniband():
    transports = nccl_transports(
        "a:1:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read\n"
        "a:1:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 8[0] [send] via NET/Socket/0\n"
    )
    assert transports == ("NET/Socket", "P2P")
    result = AllReduce(16, 4, 0.01, 0, transports)
    assert check_all_reduce(result, nodes=2, infiniband=["mlx5_0"]).level == "warning"
    assert check_all_reduce(result, nodes=2, infiniband=[]).level == "ok"
    assert check_all_reduce(result, nodes=1, infiniband=["mlx5_0"]).level == "ok"
    assert check_all_reduce(replace(result, transports=("NET/IB",)), nodes=2, infiniband=["mlx5_0"]).level == "ok"


def test_a_folder_for_traces_is_made_or_the_launch_is_refused(tmp_path):
    node.preflight(EngineSettings("model", device="cpu", profile_dir=str(tmp_path / "new" / "traces")))
    assert list((tmp_path / "new" / "traces").iterdir()) == []
    (tmp_path / "file").touch()
    with pytest.raises(LaunchError, match=r"--profile-dir \S+/file/traces cannot be written: Not a directory"):
        node.preflight(EngineSettings("model", device="cpu", profile_dir=str(tmp_path / "file" / "traces")))
