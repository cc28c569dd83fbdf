"""What `stepwire export`, `import` and `inspect` share."""

import argparse
import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

import stepwire as sw
from stepwire.cli import _servers
from stepwire.store._progress import progress
from stepwire.store.formats._checking import check
from stepwire.store.formats._registry import WRITERS
from stepwire.store.formats._rows import BadFile, Incoming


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
    parser.add_argument("--format", choices=WRITERS, help="default: by the file's first bytes")
    parser.add_argument(
        "--values", metavar="TENSOR", help="the weights, in a file that has several tensors"
    )
    parser.add_argument("--keys", metavar="TENSOR", help="their ids, or '' to number them from 0")


def connect(options: argparse.Namespace) -> sw.Client:
    if not (urls := _servers.listed(options.server or [])):
        raise ValueError("no server was named: give --server URL, or set STEPWIRE_SERVERS")
    return sw.connect(urls, timeout=options.timeout)


def attach(client: sw.Client, name: str) -> sw.Table | None:
    """The table of this name, if there is one. It must not be a dense parameter."""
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
    """So that an unfinished file is removed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextlib.contextmanager
def about(path: Path) -> Iterator[None]:
    try:
        yield
    except BadFile as fault:
        raise ValueError(f"{path}: {fault}") from None


def checked_count(rows: Incoming) -> int:
    with progress("checking", rows.count) as advance:
        return check(rows, advance)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
