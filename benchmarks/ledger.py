"""Runs tests so that neither a crash nor the end of the time loses those before it, or hides those after.

This is a pytest plugin too. It notes each test in a file as the test begins and ends, and leaves out those in the file.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from benchmarks.servers import PartFailed, run_script

_BEGUN, _PASSED, _FAILED = "begun", "passed", "failed"


def run_tests(selection: Sequence[str], ledger: Path, sample: int | None) -> None:
    """Goes on from where the `ledger` ends. With a `sample`, only that many of the tests run."""
    options = ["-p", __name__, f"--ledger={ledger}", f"--sample={sample or 0}", "--continue-on-collection-errors"]
    # A test that the last run's time cut short gets another turn.
    before = {name: state for name, state in _read(ledger).items() if state != _BEGUN}
    ledger.write_text("".join(f"{state} {name}\n" for name, state in before.items()))
    while True:
        # The tests simulate cards of their own.
        status, _ = run_script(["pytest", *options, *selection], without="SHOAL_TEST_CARDS")
        states, failed = _read(ledger), [name for name, state in _read(ledger).items() if state != _PASSED]
        if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or states == before:
            break
        before = states  # It crashed, or left off. A new process has a working CUDA context again.
    if failed:
        ledger.write_text("".join(f"{state} {name}\n" for name, state in states.items() if state == _PASSED))
        raise PartFailed(f"{len(failed)} of {len(states)} tests failed: {', '.join(f'`{each}`' for each in failed)}")
    if not states or status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise PartFailed(f"`pytest {' '.join(selection)}` exited with status {status}")
    ledger.unlink()


def _read(ledger: Path) -> dict[str, str]:
    lines = ledger.read_text().splitlines() if ledger.exists() else []
    return {name: state for state, _, name in (line.partition(" ") for line in lines)}


def _note(item: pytest.Item, state: str) -> None:
    with item.config.getoption("ledger").open("a") as ledger:
        ledger.write(f"{state} {item.nodeid}\n")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ledger", type=Path)
    parser.addoption("--sample", type=int, default=0)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if sample := config.getoption("sample"):
        items[:] = items[len(items) // sample // 2 :: max(len(items) // sample, 1)][:sample]
    done = _read(config.getoption("ledger"))
    items[:] = [each for each in items if each.nodeid not in done]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    failures = item.session.testsfailed
    _note(item, _BEGUN)
    result = yield
    _note(item, _PASSED if item.session.testsfailed == failures else _FAILED)
    if item.session.testsfailed > failures and _context_is_broken():
        item.session.shouldstop = "the CUDA context is broken"
    return result


def _context_is_broken() -> bool:
    """After an illegal memory access, every later call in the process fails too."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
