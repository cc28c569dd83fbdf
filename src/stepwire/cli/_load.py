"""`stepwire load`."""

import argparse

from stepwire.checkpoint._checkpoint import Checkpoint
from stepwire.cli import _moving
from stepwire.cli._terminal import say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Replaces or creates the tables that a checkpoint has, on running servers. Other tables "
        "stay, and nothing changes until all of it has been checked."
    )
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a checkpoint or a delta; or the servers' shares, or a base and its deltas in order",
    )
    parser.add_argument(
        "--discard-old",
        action="store_true",
        help="drop the old tables first, to make room; a load that fails then leaves neither",
    )
    _moving.add_server_flags(parser)


def run(options: argparse.Namespace) -> None:
    _moving.end_on_sigterm_as_on_ctrl_c()
    loaded = _moving.tables_and_steps(Checkpoint(options.paths).tables.values())
    with _moving.connect(options) as client:
        client.load(options.paths, discard_old=options.discard_old)
    say(f"loaded {loaded} from {', '.join(options.paths)}")
