import pytest

from shoal_shard.config.settings import EngineSettings

KERNEL_FLAGS = {"enable_fused_projections": True, "enable_dependent_launch": True}


@pytest.mark.parametrize(
    ("flags", "on_gpu", "start"),
    [
        (KERNEL_FLAGS, False, "--enable-fused-projections and --enable-dependent-launch change nothing on the CPU"),
        ({"enable_dependent_launch": True}, False, "--enable-dependent-launch changes nothing on the CPU"),
        ({"record_cpu_graphs": True}, True, "--record-cpu-graphs changes nothing on a GPU"),
        ({"enable_torch_compile": True}, True, "--enable-torch-compile changes nothing"),
        ({"torch_compile_max_bs": 8}, False, "--torch-compile-max-bs changes nothing"),
    ],
)
def test_flags_that_change_nothing_get_one_line(flags, on_gpu, start):
    (note,) = EngineSettings("model", **flags).idle_flags(on_gpu=on_gpu)
    assert note.startswith(start)


def test_flags_that_take_effect_get_none():
    assert EngineSettings("model", **KERNEL_FLAGS).idle_flags(on_gpu=True) == []
    assert EngineSettings("model", record_cpu_graphs=True).idle_flags(on_gpu=False) == []


def test_an_empty_profile_dir_is_not_taken_for_the_working_directory():
    with pytest.raises(ValueError, match="--profile-dir is empty"):
        EngineSettings("model", profile_dir="")
