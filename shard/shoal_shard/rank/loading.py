"""Gets a model's weights onto its device."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from shoal_shard.checkpoint.locate import holds_weights, locate
from shoal_shard.host.background import in_thread
from shoal_shard.host.threads import unbound
from shoal_shard.layers.loader import load_dummy, load_weights
from shoal_shard.models.model import Model
from shoal_shard.rank.reporter import Reporter

_LOOK_EVERY_S = 0.5
_T = TypeVar("_T")


def fetch_weights(model_path: str, revision: str | None, folder: Path, reporter: Reporter) -> Path:
    """The folder with the weights in it. `folder` is where config.json was found."""
    find = partial(locate, model_path, weights=True, revision=revision)
    if os.path.isdir(os.path.expanduser(model_path)):  # noqa: PTH111, PTH112 (as `locate` decides it)
        return find()
    if holds_weights(folder):  # Then the rank need neither import the hub's library nor ask the hub again.
        return locate(str(folder), weights=True)
    reporter.enter("downloading")
    # A node's ranks share one download, which the hub's locks give to any of them, so each watches the disk.
    with unbound():
        return await_with_progress(in_thread(find), folder.parents[1], reporter)


def await_with_progress(work: Future[_T], folder: Path, reporter: Reporter) -> _T:
    """Waits for work that reports nothing itself. It counts as progress while what `folder` holds keeps changing."""
    seen_bytes = 0
    while wait([work], _LOOK_EVERY_S).not_done:
        if (stored_bytes := _stored_bytes(folder)) != seen_bytes:
            seen_bytes = stored_bytes
            reporter.tick()
    return work.result()


def fill_weights(models: Sequence[Model], folders: Sequence[Path], reporter: Reporter) -> None:
    """From each model's folder, or at random without any. Progress runs once through all of them."""
    sizes = [model.weight_bytes for model in models]

    def report(index: int, done_bytes: int, total_bytes: int) -> None:
        reporter.loaded(sum(sizes[:index]) + sizes[index] * done_bytes // max(total_bytes, 1), sum(sizes))

    for index, model in enumerate(models):
        if folders:
            load_weights(model, folders[index], partial(report, index))
        else:
            load_dummy(model)
        report(index, 1, 1)


def _stored_bytes(folder: Path) -> int:
    """Counts blocks, because a download may give a file its full length before filling it."""
    blocks = 0
    for parent, _, names in os.walk(folder):  # Unlike a glob, it passes over a folder that has gone.
        for name in names:
            with suppress(OSError):  # A finished file is renamed.
                blocks += Path(parent, name).lstat().st_blocks
    return 512 * blocks
