"""`stepwire abort`."""

import argparse

from stepwire.cli import _servers
from stepwire.cli._terminal import say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Ends a table's session, whoever opened it. Its ranks get session_failed, and the steps "
        "that were committed stay. An asynchronous job with no name then starts from 0."
    )
    _servers.add_shards_and_table(parser)


def run(options: argparse.Namespace) -> None:
    name = options.table
    with _servers.connect_for_table(options) as client:
        shares = [each for shard in client.stats() for each in shard["tables"]]
        if not (sessions := [each["session"] for each in shares if each["name"] == name]):
            raise _servers.no_table(name)
        table = client.table(name)
        table.abort()
        outcome = "aborted the session of" if any(sessions) else "there is no session on"
        say(f"{outcome} table {name!r}, which is at step {table.step:,}")
