"""What `stepwire save`, `load`, `export`, `import` and `inspect` share."""

import argparse
import signal
from collections.abc import Collection
from pathlib import Path

import stepwire as sw
from stepwire._disk._progress import progress
from stepwire.checkpoint._description import TableDescription
from stepwire.cli import _servers
from stepwire.cli._terminal import complain
from stepwire.formats._checking import check
from stepwire.formats._paddle_tables import RULES
from stepwire.formats._registry import READERS
from stepwire.formats._rows import Choice, Incoming


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--server",
        action="append",
        metavar="URL",
        help="repeated for each shard, in order (default: STEPWIRE_SERVERS)",
    )
    parser.add_argument(
        "--timeout", type=float, default=30, metavar="SECONDS", help="for each wait (default: 30)"
    )


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=READERS, help="default: by how the file starts")
    add("--values", metavar="NAME", help="the tensor or column of the weights, among several")
    add(
        "--keys",
        metavar="NAME",
        help="the tensor or column of the keys, a second .npy, or '' to number the rows from 0",
    )
    add(
        "--first-column",
        choices=("ids", "words"),
        help="of word2vec and GloVe files (default: ids if most of the first 1,000 are numbers)",
    )
    add("--dim", type=int, metavar="N", help="of a Paddle table that does not say")
    add("--paddle-rule", choices=RULES, help="that trained a MemorySparseTable (default: adagrad)")


def choice_of(options: argparse.Namespace) -> Choice:
    return Choice(*(getattr(options, field) for field in Choice._fields))


def connect(options: argparse.Namespace) -> sw.Client:
    if not (urls := _servers.listed(options.server or [])):
        raise ValueError("no server was named: give --server URL, or set STEPWIRE_SERVERS")
    return sw.connect(urls, timeout=options.timeout)


def attach(client: sw.Client, name: str) -> sw.Table | None:
    """Returns the table of this name, if there is one. A dense parameter is refused."""
    try:
        client.dense(name)
    except sw.StepwireError as refusal:
        if refusal.code == "unknown_table":
            return None
        if refusal.code != "config_mismatch":
            raise
        return client.table(name)
    raise is_dense(name)


def is_dense(name: str) -> ValueError:
    return ValueError(
        f"{name!r} is a dense parameter, which has no keys; use client.dense({name!r}).pull() and "
        ".assign()"
    )


def end_on_sigterm_as_on_ctrl_c() -> None:
    """SIGTERM then unwinds the command, which removes an unfinished file."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def checked_count(path: Path, rows: Incoming) -> int:
    with progress("checking", rows.count) as advance:
        count = check(rows, advance)
    if rows.warning:
        complain(f"warning: {path}: {rows.warning}")
    return count


def tables_and_steps(tables: Collection[TableDescription]) -> str:
    clocks = sorted({table.clock for table in tables}) or [0]
    when = f"steps {clocks[0]:,} to {clocks[-1]:,}" if clocks[1:] else f"step {clocks[0]:,}"
    return f"{counted(len(tables), 'table')} at {when}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
