"""The one log format of every Shoal process."""

import logging


def configure_logging(source: str) -> None:
    """`source` names the process in each line, such as "router" or "rank 3"."""
    logging.basicConfig(format=f"%(asctime)s %(levelname)-7s {source}: %(message)s", datefmt="%H:%M:%S", force=True)
    for package in ("shoal", "shoal_cli", "shoal_router", "shoal_shard", "shoal_kernels"):
        logging.getLogger(package).setLevel(logging.INFO)
