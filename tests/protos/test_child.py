"""Each test's child is this module, told by name which function to run."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from shoal._child import Child, watch


def main(link, name, *arguments):
    return globals()[name](link, *arguments)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


def start(function, *arguments, **options):
    return closing(Child(Path(__file__).stem, function.__name__, *arguments, **options))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def echo(link, first):
    print("Output is no message.", flush=True)
    link.send((first, os.environ.get("GIVEN")))
    while True:
        link.send(link.receive())


def test_arguments_and_messages_of_any_size_arrive_and_stay_out_of_ps():
    secret, large = "sesame" * 2**16, os.urandom(2**22)
    with start(echo, secret, title="echo 1", env={"GIVEN": "yes"}) as child:
        assert child.receive() == (secret, "yes")
        for message in large, None, [large, 1]:
            child.send(message)
            assert child.receive() == message
        shown = psutil.Process(child.process.pid).cmdline()
        assert shown[-1] == "echo 1" and "sesame" not in str(shown)


def end(link, how):
    if how == "half a message":
        link.socket.sendall(b"\x80\x05B\xff\xff\x00\x00half")
        os.kill(os.getpid(), signal.SIGKILL)
    return {"status": 3, "nothing": None}[how]


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("status", "exited with status 3"),
        ("nothing", "exited with status 0"),
        ("exception", "exited with status 1"),
        ("half a message", "was killed by SIGKILL"),
    ],
)
def test_the_end_of_a_child_is_named(capfd, how, words):
    with start(end, how) as child:
        asyncio.run(watch([child]))
        child.send("too late")
        with pytest.raises(ChildProcessError, match=words):
            child.receive()
    assert ("KeyError: 'exception'" in capfd.readouterr().err) == (how == "exception")


def start_a_program_and_stop(link):
    link.send((os.getpid(), subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"]).pid))
    os.kill(os.getpid(), signal.SIGSTOP)


def be_a_parent(link):
    with start(start_a_program_and_stop) as child:
        link.send(child.receive())
        link.receive()


@pytest.mark.timeout(60)
def test_a_stopped_child_and_its_own_children_die_with_a_parent_that_is_killed():
    with start(be_a_parent) as parent:
        family = [psutil.Process(pid) for pid in parent.receive()]
        while family[0].status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        parent.process.kill()
        while not all(map(is_gone, family)):
            time.sleep(0.01)


def on_sigterm(link, obeys):
    signal.signal(signal.SIGTERM, (lambda *_: os._exit(7)) if obeys else signal.SIG_IGN)
    link.send("ready")
    link.receive()


@pytest.mark.parametrize(("obeys", "grace_s", "status"), [(True, 60, 7), (False, 0.1, -9), (True, 0, -9)])
def test_stopping_asks_first_if_there_is_time_and_then_kills(obeys, grace_s, status):
    with start(on_sigterm, obeys) as child:
        child.receive()
        asyncio.run(child.stop(grace_s))
        assert child.process.returncode == status


def test_a_child_that_cannot_start_leaves_nothing_behind(monkeypatch):
    own = psutil.Process()
    before = own.children(), own.num_fds()
    monkeypatch.setattr(sys, "executable", "/nonexistent/python")
    with pytest.raises(FileNotFoundError):
        Child("anything")
    assert (own.children(), own.num_fds()) == before
