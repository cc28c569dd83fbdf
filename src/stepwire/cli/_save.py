"""`stepwire save`."""

import argparse

from stepwire._disk._files import as_path
from stepwire.checkpoint._share import open_share
from stepwire.cli import _moving
from stepwire.cli._terminal import say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Writes a checkpoint of running servers, in place of any that is at PATH. Training goes "
        "on meanwhile."
    )
    parser.add_argument("path", metavar="PATH", help="a directory")
    parser.add_argument(
        "--base",
        action="append",
        metavar="DIR",
        help="write only what differs from this checkpoint; repeated for each server's share",
    )
    parser.add_argument(
        "--table", action="append", metavar="NAME", help="repeated for each (default: all)"
    )
    _moving.add_server_flags(parser)


def run(options: argparse.Namespace) -> None:
    _moving.end_on_sigterm_as_on_ctrl_c()
    with _moving.connect(options) as client:
        client.save(options.path, options.base, tables=options.table)
    saved = _moving.tables_and_steps(open_share(as_path(options.path)).manifest.tables)
    say(f"saved {saved} to {options.path}{', as a delta' if options.base else ''}")
