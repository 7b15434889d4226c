"""What the supervisor learns of trouble in a rank's native libraries. The ranks are real up to `run_rank`."""

import asyncio
import importlib.util
import os
import re
import subprocess
import sysconfig
import textwrap

import pytest

from shoal_shard.preflight.nccl_log import NcclLog
from shoal_shard.server.process import RankProcess
from tests.support.ranks import STAND_IN_MODEL
from tests.support.servers import ShardCommand

pytestmark = pytest.mark.slow

SITE = """
import ctypes, os, signal, sys, time, types

def nccl_says(*lines):
    with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
        log.writelines(lines)

def catches(number):
    return int(open("/proc/self/status").read().partition("SigCgt:")[2].split()[0], 16) >> (number - 1) & 1

def run_rank(rank, link, reporter):
{body}

sys.modules["shoal_shard.rank.startup"] = types.SimpleNamespace(run_rank=run_rank)
"""
THIEF = """
#include <Python.h>
#include <signal.h>
void steal(void) { signal(SIGSEGV, SIG_DFL); }
__attribute__((constructor)) void on_load(void) { steal(); }
static int on_exec(PyObject *module) { steal(); return 0; }
static PyModuleDef_Slot slots[] = {{Py_mod_exec, on_exec}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "thief", .m_slots = slots};
PyMODINIT_FUNC PyInit_thief(void) { return PyModuleDef_Init(&definition); }
"""
# In the form that NCCL's debug.cc gives them.
INFO = "a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via SHM/direct/direct\n"
WARNING = "\n[2026-01-01 00:00:00] a:7:9 [0] misc/socket.cc:589 NCCL WARN {}\n"
NO_ROUTE = "socketPollConnect: connect returned No route to host"


@pytest.fixture
def ranks_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("NCCL_DEBUG", raising=False)
    monkeypatch.delenv("NCCL_DEBUG_FILE", raising=False)

    def write(*lines):
        (tmp_path / "sitecustomize.py").write_text(SITE.format(body=textwrap.indent("\n".join(lines), "    ")))

    return write


def last_report():
    async def run():
        rank = RankProcess(0, [], {})
        await rank.connect()
        await rank.listen(lambda _: None)
        await rank.close()
        return rank.report

    return asyncio.run(run())


def assert_stack_is_of_the_crash(report):
    assert report.death.what == "was killed by SIGSEGV"
    assert re.match(r"Fatal Python error: Segmentation fault\n.* in string_at\n.* in run_rank\n", report.stack, re.S)


@pytest.mark.skipif(not importlib.util.find_spec("flashinfer"), reason="needs flashinfer-python")
def test_a_segfault_after_importing_flashinfer_has_its_stack(ranks_run):
    ranks_run("import flashinfer", "ctypes.string_at(8)")
    assert_stack_is_of_the_crash(last_report())


@pytest.mark.parametrize(
    "theft",
    [
        "import thief",
        "ctypes.CDLL(LIBRARY)",
        "ctypes.CDLL(LIBRARY).steal()\nwhile not catches(signal.SIGSEGV): time.sleep(0.05)",
    ],
    ids=["extension", "ctypes", "later call"],
)
@pytest.mark.timeout(60)
def test_no_library_keeps_the_signal(ranks_run, tmp_path, theft):
    library, headers = tmp_path / "thief.so", sysconfig.get_path("include")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-I", headers, "-xc", "-", "-o", library], input=THIEF.encode(), check=True
    )
    ranks_run(f"LIBRARY = {str(library)!r}", theft, "ctypes.string_at(8)")
    assert_stack_is_of_the_crash(last_report())


@pytest.mark.parametrize(
    ("ending", "headline"),
    [
        ("raise RuntimeError('unhandled system error')", "raised RuntimeError"),
        ("os.abort()", "was killed by SIGABRT"),
        ("ctypes.PyDLL(None).pause()", "is stuck"),  # It holds the GIL, so the rank can say nothing more.
    ],
    ids=["error", "crash", "hang"],
)
@pytest.mark.parametrize("serving", [False, True], ids=["start", "later"])
def test_a_failure_shows_nccls_warnings(ranks_run, serving, ending, headline):
    ranks_run(
        "link.receive(None)",
        f"if {serving}: reporter.ready(0)",
        f"nccl_says({INFO!r}, *[{WARNING.format(NO_ROUTE)!r}] * 3)",
        ending,
    )
    limits = ["--watchdog-timeout" if serving else "--startup-timeout", 3] if headline == "is stuck" else []
    with ShardCommand(STAND_IN_MODEL, *limits) as shard:
        assert shard.exit_status() == 1
        before, report = shard.output.split("ERROR")
    assert before.count(f"NCCL warns on rank 0: {NO_ROUTE}\n") == 1
    assert headline in report and f"NCCL's latest warnings on node 0:\n    rank 0: {NO_ROUTE}\n" in report
    assert "NCCL INFO" not in before + report


def test_a_rank_reads_its_transport_from_the_same_log(ranks_run):
    ranks_run(
        "from shoal_shard.preflight.devices import nccl_transports",
        "from shoal_shard.preflight.nccl_log import read_own_log",
        f"nccl_says({INFO!r})",
        "raise RuntimeError(nccl_transports(read_own_log()))",
    )
    assert last_report().death.what == "raised RuntimeError: ('SHM',)"


def test_a_warning_is_read_once_it_is_whole_and_only_the_latest_are_kept():
    log = NcclLog()
    with open(f"/proc/self/fd/{log.fd}", "wb", buffering=0) as nccl:  # noqa: PTH123
        nccl.write(WARNING.format("half")[:-1].encode())
        assert log.new_warnings() == []
        nccl.write(b" of caf\xe9\n" + "".join(map(WARNING.format, range(6))).encode())
    assert log.new_warnings() == ["half of caf\ufffd", *"012345"]
    assert (log.new_warnings(), list(log.latest_warnings)) == ([], list("12345"))
    log.close()


@pytest.mark.parametrize(
    ("name", "value", "ours"),
    [("NCCL_DEBUG", "VERSION", True), ("NCCL_DEBUG", "warn", False), ("NCCL_DEBUG_FILE", "nccl.%p", False)],
)
def test_nccls_log_is_borrowed_only_if_the_user_has_none(ranks_run, monkeypatch, name, value, ours):
    monkeypatch.setenv(name, value)
    log = NcclLog()
    assert bool(log.variables) == ours
    log.close()
