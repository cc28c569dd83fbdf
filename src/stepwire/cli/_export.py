"""`stepwire export`."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

import stepwire as sw
from stepwire.cli import _moving
from stepwire.cli._moving import counted
from stepwire.cli._terminal import say
from stepwire.store._checkpoint_reader import Checkpoint
from stepwire.store._progress import progress
from stepwire.store._settings import Optimizer
from stepwire.store.formats._registry import SUFFIXES, WRITERS
from stepwire.store.formats._rows import Keys, Outgoing, Values, spell

Batches = Callable[[], Iterable[tuple[Keys, Values]]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Writes a table's keys and weights, without its optimizer's slots, from running servers "
        "or from a checkpoint."
    )
    parser.add_argument("table", metavar="TABLE", help="its name")
    parser.add_argument("file", type=Path, metavar="FILE", help="for TensorFlow, the prefix")
    parser.add_argument(
        "--format", choices=WRITERS, help=f"default: by the suffix, one of {', '.join(SUFFIXES)}"
    )
    parser.add_argument(
        "--checkpoint",
        action="append",
        metavar="DIR",
        help="read this and no server; repeated for each server's share",
    )
    _moving.add_server_flags(parser)
    parser.add_argument(
        "--keep-zeros", action="store_true", help="also write the rows that group lasso has zeroed"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    _moving.end_on_sigterm_as_on_ctrl_c()
    options.format = options.format or SUFFIXES.get(options.file.suffix.lower())
    if options.format is None:
        raise ValueError(
            f"{options.file} does not end in any of {', '.join(SUFFIXES)}; give --format, with "
            f"one of {', '.join(WRITERS)}"
        )
    if options.checkpoint is None:
        with _moving.connect(options) as client:
            if (table := _moving.attach(client, options.table)) is None:
                raise sw.StepwireError(
                    "unknown_table", f"there is no table {options.table!r}; check its name"
                )
            _export(options, table.dim, table.optimizer, len(table), table.batches)
        return
    if options.server:
        raise ValueError("give --server or --checkpoint, not both")
    tables = Checkpoint(options.checkpoint).tables
    if (saved := tables.get(options.table)) is None:
        raise ValueError(f"the checkpoint has no table {options.table!r}; it has {list(tables)}")
    if saved.settings.shape is not None:
        raise _moving.is_dense(options.table)

    def batches() -> Iterator[tuple[Keys, Values]]:
        return ((part.keys, part.values) for part in saved.parts())

    _export(options, saved.settings.dim, saved.settings.optimizer, saved.rows, batches)


def _export(
    options: argparse.Namespace, dim: int, optimizer: Optimizer, total: int, batches: Batches
) -> None:
    count = total
    if isinstance(optimizer, sw.GroupAdam | sw.GroupAdagrad) and not options.keep_zeros:
        count, batches = _without_zeroed(total, batches)

    def exactly(advance: Callable[[int], object]) -> Iterator[tuple[Keys, Values]]:
        seen = 0
        for keys, values in batches():
            if (seen := seen + len(keys)) > count:
                break
            if not (finite := np.isfinite(values)).all():
                key = spell(int(keys[finite.argmin() // dim]))
                raise ValueError(f"the row of key {key} is not finite; assign or delete it first")
            yield keys, values
            advance(len(keys))
        if seen != count:
            raise sw.StepwireError(
                "table_changed",
                f"table {options.table!r} changed after its rows were counted; export it while "
                "nothing trains, or from a checkpoint",
            )

    with progress("exporting", count) as advance:
        rows = Outgoing(options.table, dim, count, exactly(advance))
        WRITERS[options.format](options.file, rows)
    left_out = f", leaving out {counted(total - count, 'zeroed row')}" if count < total else ""
    say(f"exported {counted(count, 'row')} of dim {dim} to {options.file}{left_out}")


def _without_zeroed(total: int, batches: Batches) -> tuple[int, Batches]:
    """Costs a pass of its own, since a file's layout depends on how many rows it has."""
    count = 0
    with progress("counting", total) as advance:
        for keys, values in batches():
            count += int(values.any(axis=1).sum())
            advance(len(keys))

    def kept() -> Iterator[tuple[Keys, Values]]:
        for keys, values in batches():
            wanted = values.any(axis=1)
            yield keys[wanted], values[wanted]

    return count, kept
