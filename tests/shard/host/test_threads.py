import logging
import os

import pytest

from shoal_shard.host.threads import openmp_variables

V2, V1 = "0::/pod/box\n", "4:cpuset:/\n3:cpu,cpuacct:/docker/abc\n0::/\n"


def v1(quota_us):
    return {"cpu/cpu.cfs_quota_us": quota_us, "cpu/cpu.cfs_period_us": 100_000}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores, whose second hyperthreads are CPUs 8 to 15."""

    def make(membership, limits, affinity=range(16)):
        for name in "OMP_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity))
        files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()} | {"proc/self/cgroup": membership}
        for cpu in range(16):
            files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".strip() + "\n")
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("membership", "limits", "ranks", "said"),
    [
        (V2, {"pod/box/cpu.max": "max 100000"}, 1, "8 (8 usable physical core(s))"),
        (V2, {"pod/box/cpu.max": "600000 100000", "pod/cpu.max": "175000 50000"}, 1, "3 (a CPU quota of 3.5)"),
        (V2, {"cpu.max": "50000 100000"}, 1, "1 (a CPU quota of 0.5)"),
        (V2, {"cpu.max": "1200000 100000"}, 3, "2 (8 usable physical core(s), shared by 3 ranks)"),
        (V1, v1(400_000), 2, "2 (a CPU quota of 4, shared by 2 ranks)"),
        (V1, v1(-1), 16, "1 (8 usable physical core(s), shared by 16 ranks)"),
    ],
)
def test_ranks_share_the_tightest_quota_or_the_cores(machine, caplog, membership, limits, ranks, said):
    with caplog.at_level(logging.INFO):
        assert openmp_variables(ranks, machine(membership, limits))["OMP_NUM_THREADS"] == said.split()[0]
    assert caplog.messages == [f"CPU threads for each rank: {said}."]


@pytest.mark.parametrize(("affinity", "threads"), [([0, 1, 2], "3"), ([0, 8, 1, 9], "2"), ([20, 21], "2")])
def test_only_the_cores_of_the_affinity_count(machine, affinity, threads):
    assert openmp_variables(1, machine(V1, v1(400_000), affinity))["OMP_NUM_THREADS"] == threads


@pytest.mark.parametrize(("chosen", "threads"), [("7", "7"), ("", "2")])
def test_the_users_own_number_wins(machine, monkeypatch, chosen, threads):
    root = machine(V1, v1(400_000))
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    assert openmp_variables(2, root)["OMP_NUM_THREADS"] == threads


@pytest.mark.parametrize(
    ("quota_us", "ranks", "affinity", "places"),
    [
        (-1, 1, [0, 8, 1, 9, 2], "{0,8},{1,9},{2}"),
        (300_000, 1, range(8), "{0,1},{2,3,4},{5,6,7}"),
        (-1, 4, range(8), "{0,1,2,3},{4,5,6,7}"),
        (100_000, 1, range(8), None),
    ],
)
def test_each_thread_keeps_to_its_own_share_of_the_cores(machine, quota_us, ranks, affinity, places):
    variables = openmp_variables(ranks, machine(V1, v1(quota_us), affinity))
    assert (variables.get("OMP_PLACES"), variables.get("OMP_PROC_BIND")) == (places, places and "close")


@pytest.mark.parametrize(
    "chosen", ["OMP_PROC_BIND=false", "GOMP_CPU_AFFINITY=3", "OMP_NUM_THREADS=9", "OMP_NUM_THREADS=4,2"]
)
def test_threads_are_left_free_where_the_user_has_other_plans(machine, monkeypatch, chosen):
    root = machine(V1, v1(-1))
    monkeypatch.setenv(*chosen.split("="))
    assert not openmp_variables(1, root).keys() & {"OMP_PLACES", "OMP_PROC_BIND"}


def test_a_rank_that_may_get_a_gpu_is_left_free(machine):
    def bound():
        return [device for device in ("auto", "cpu", "cuda") if "OMP_PLACES" in openmp_variables(1, root, device)]

    root = machine(V1, v1(-1))
    assert bound() == ["auto", "cpu"]
    (root / "dev").mkdir()
    (root / "dev/nvidiactl").touch()
    assert bound() == ["cpu"]
