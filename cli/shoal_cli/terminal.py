"""Prints what a model or a server sent as plain text, whatever is in it."""

import sys
from collections.abc import Iterable, Sequence

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_VISIBLE = str.maketrans({**_CONTROLS, ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""})


def printable(text: str) -> str:
    """Spells out control characters. It works one at a time, so an escape split across two pieces is harmless too."""
    return text.translate(_VISIBLE)


def warn(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box  # Every command imports this module, and few print a table.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False
    )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # A pipe or a log has no width to fit into.
    Console(width=None if sys.stdout.isatty() else 200).print(table)
