"""`stepwire drop`."""

import argparse

from stepwire.cli import _servers
from stepwire.cli._terminal import say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Removes a table that has no session, with all its rows. Only a checkpoint can bring it "
        "back."
    )
    _servers.add_shards_and_table(parser)


def run(options: argparse.Namespace) -> None:
    with _servers.connect_for_table(options) as client:
        if not client.drop(options.table):
            raise _servers.no_table(options.table)
    say(f"dropped table {options.table!r}")
