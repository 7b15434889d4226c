"""A run goes on after a failure, ends in time, and is taken up again by the next."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import run as running
from benchmarks.clock import OutOfTime, within
from benchmarks.ledger import run_tests
from benchmarks.run import Options, Run
from benchmarks.servers import PartFailed, run_script
from benchmarks.table import UNFINISHED
from tests.support.servers import assert_gone

ROOT = Path(__file__).parents[2]
CEILINGS = {"device": "a card", "on_gpu": True, "cuda": "12", "dtype": "bfloat16"}
CEILINGS |= {"copy_bytes_per_s": 1, "matmul_flops_per_s": 1}


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Runs made-up parts. Returns those that ran, and every part's outcome."""
    monkeypatch.setattr(running, "_versions", lambda _: {})
    monkeypatch.setattr("subprocess.run", lambda *_, **__: SimpleNamespace(returncode=0, stdout=json.dumps(CEILINGS)))

    def measure(parts, flags=(), afresh=False):
        ran = []

        def part(_, name):
            ran.append(name)
            if parts[name]:
                raise parts[name]

        monkeypatch.setattr(Run, "_part", part)
        run = Run(Options("cuda", False, afresh, ("single",), 1, 1, tmp_path, flags), tmp_path)
        run.measure(list(parts), time.monotonic() + 1000)
        return "".join(ran), run.report.parts

    return measure


def test_the_unfinished_go_first_then_the_failed_and_then_all_again(measure):
    ran, outcomes = measure({"a": None, "b": KeyError("x"), "c": PartFailed("no"), "d": OutOfTime()})
    assert (ran, outcomes) == (
        "abcd",
        {"a": "passed", "b": "FAILED: KeyError('x')", "c": "FAILED: no", "d": UNFINISHED},
    )
    assert [measure(dict.fromkeys("abcd"))[0] for _ in range(3)] == ["d", "bc", "abcd"]


@pytest.mark.parametrize("change", [{"flags": ("--page-size", "1")}, {"afresh": True}])
def test_a_run_with_other_options_keeps_nothing(measure, change):
    measure({"a": None, "b": OutOfTime()})
    assert measure(dict.fromkeys("ab"), **change)[0] == "ab"


def test_the_end_of_the_time_ends_a_script_and_all_that_it_started(tmp_path, monkeypatch):
    (tmp_path / "endless.py").write_text(
        "import os, signal, subprocess\n"
        "child = subprocess.Popen(['sleep', '600'])\n"
        "open('pid', 'w').write(str(child.pid))\n"
        "os.kill(os.getppid(), signal.SIGALRM)\n"
        "child.wait()\n"
    )
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OutOfTime), within(500):
        run_script(["endless"])
    pid = int((tmp_path / "pid").read_text())
    assert_gone([each for each in psutil.process_iter() if each.pid == pid])


@pytest.mark.slow
def test_tests_go_on_after_a_crash_and_those_that_passed_never_run_again(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(
        "import os, pytest\n"
        "@pytest.mark.parametrize('name', 'abcd')\n"
        "def test(name):\n"
        "    open('ran', 'a').write(name)\n"
        "    if not os.path.exists('mended'):\n"
        "        assert name != 'c'\n"
        "        name == 'b' and os._exit(139)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    with pytest.raises(PartFailed, match=r"2 of 4 tests failed: `.*\[b\]`, `.*\[c\]`"):
        run_tests(["test_some.py"], tmp_path / "ledger", None)
    (tmp_path / "mended").touch()
    run_tests(["test_some.py"], tmp_path / "ledger", None)
    assert (tmp_path / "ran").read_text() == "abcd" + "bc"
