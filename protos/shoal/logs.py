"""The log formats of every Shoal process."""

import json
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal

# Only a record's own first line starts at the margin, and nothing in a record can move a terminal's cursor.
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)}
_ONE_RECORD = str.maketrans({**_ESCAPES, ord("\n"): "\n  ", ord("\t"): "\t"})


@dataclass(frozen=True)
class LogSettings:
    log_level: Annotated[Literal["debug", "info", "warning", "error"], "The least severe messages to log"] = "info"
    log_format: Annotated[Literal["text", "json"], "With json, each record is one object on one line"] = "text"


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).translate(_ONE_RECORD)


class _Json(logging.Formatter):
    """A record's `extra={"fields": {...}}` become keys of its object."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "source": self._source}
        return json.dumps(entry | {"message": super().format(record)} | getattr(record, "fields", {}))


def configure_logging(source: str, settings: LogSettings | None = None) -> None:
    """`source` names the process in each line, such as "router" or "rank 3"."""
    settings = settings or LogSettings()
    text = _Text(f"%(asctime)s %(levelname)-7s {source}: %(message)s", datefmt="%H:%M:%S")
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(source) if settings.log_format == "json" else text)
    logging.basicConfig(handlers=[handler], force=True)
    for package in ("shoal", "shoal_cli", "shoal_router", "shoal_shard", "shoal_kernels"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
