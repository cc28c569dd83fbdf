"""Takes a run's tables back to a checkpoint, whatever state they are in."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stepwire._runs._binding import BROKEN, Binding
from stepwire._runs._claims import Standing
from stepwire._runs._versions import model_id
from stepwire.checkpoint._altered import altered_part
from stepwire.checkpoint._checkpoint import Checkpoint, SavedTable
from stepwire.checkpoint._columns import part_with
from stepwire.checkpoint._description import TableDescription
from stepwire.checkpoint._part import Layout, Part
from stepwire.checkpoint._share import read_ahead
from stepwire.client._client import Client
from stepwire.client._dense_layout import DenseLayout
from stepwire.client._table import BaseTable
from stepwire.client.checkpoints._loading import load_tables
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error

_RETRY_SECONDS = 0.1


class Restored(NamedTuple):
    """What one table is to be given."""

    binding: Binding[Any]
    table: TableDescription
    parts: Callable[[], Iterable[Part]]


def saved_tables(directories: Iterable[Path]) -> dict[str, SavedTable]:
    return {name: table for each in directories for name, table in Checkpoint(each).tables.items()}


def as_saved(binding: Binding[Any], saved: SavedTable) -> Restored:
    """The saved rows, under the binding's settings as `Table.alter` would leave them."""
    wanted = binding.wanted_of(saved.settings)
    if not saved.settings.differences(wanted):
        return Restored(binding, replace(saved, name=binding.name), lambda: read_ahead(saved.files))
    table = TableDescription.of([saved])
    table = replace(table, name=binding.name, settings=wanted, history=secrets.randbits(63))
    return Restored(
        binding, table, lambda: (altered_part(p, saved.settings, table) for p in saved.parts())
    )


def rearranged(
    binding: Binding[Any],
    initial: NDArray[np.float32],
    pieces: Sequence[tuple[SavedTable, int, int, int]],
) -> Restored:
    """A dense parameter with other members. A piece is a saved one, where the member starts there
    and here, and its size. It keeps its slots if its optimizer is of the same class.
    """
    settings, layout = binding.settings, Layout.of(binding.settings)
    cut, history = DenseLayout(initial.shape, settings.dim), secrets.randbits(63)
    table = TableDescription(binding.name, settings, 0, model=1 + secrets.randbits(62))
    if pieces:
        table = TableDescription.of([pieces[0][0]])
    table = replace(table, name=binding.name, settings=settings, rows=cut.pieces, history=history)

    def parts() -> Iterator[Part]:
        planes = np.zeros((1 + layout.slot_floats // layout.dim, initial.size), np.float32)
        planes[0], planes[1:2] = initial, getattr(settings.optimizer, "initial_accumulator", 0)
        read = {saved.name: _planes(saved) for saved in {p[0].name: p[0] for p in pieces}.values()}
        for saved, there, here, size in pieces:
            kept = None if type(saved.settings.optimizer) is type(settings.optimizer) else 1
            planes[:kept, here : here + size] = read[saved.name][:kept, there : there + size]
        rows = np.hstack([cut.cut("values", plane) for plane in planes])
        for start in range(0, len(rows), count := layout.entries_per_part()):
            values, slots = np.hsplit(rows[start : start + count], [layout.dim])
            yield part_with(
                layout, keys=cut.keys[start : start + count], values=values, slots=slots
            )

    return Restored(binding, table, parts)


def _planes(saved: SavedTable) -> NDArray[np.float32]:
    """A dense parameter's values, and then each of its slots, as flat arrays."""
    parts = list(saved.parts())
    rows = np.vstack([np.hstack([part.values, part.slots]) for part in parts])
    rows = rows[np.concatenate([part.keys for part in parts]).argsort()]
    planes = rows.reshape(len(rows), -1, saved.settings.dim).swapaxes(0, 1)
    return planes.reshape(len(planes), -1)


def restore_tables(
    bindings: Sequence[Binding[Any]],
    wanted: Mapping[str, Restored],
    patience: float,
    commit: Callable[[bool], object],
    has_model_ids: bool,
) -> None:
    """Calls `commit` once nothing more can be checked, and only then changes any table.

    `commit` is told whether these servers have trained the tables. A binding that is not `wanted`
    keeps its table, unless that cannot be used.
    """
    by_client: dict[Client, list[Restored]] = {}
    for each in wanted.values():
        by_client.setdefault(each.binding.client, []).append(each)
    _await_idle(bindings, patience)
    due = {client: own for client, own in by_client.items() if not _are_held(client, own)}
    for each in (each for own in due.values() for each in own):
        for _ in each.parts():  # The old rows go first, so the new ones must be known to be whole.
            pass
    found = _await_idle(bindings, patience)
    trained = {b: table for b, (table, now) in found.items() if now.step and not now.is_loaded}
    others = {b: table for b, table in trained.items() if not b.is_ours(found[b][1])}
    models = {each.table.version.partition("-")[0] for each in wanted.values()}
    if has_model_ids and others and models.isdisjoint(map(model_id, trained.values())):
        raise _in_the_way(
            next(iter(others)), "has been trained by another job than the checkpoint's"
        )
    step = max((each.table.clock for each in wanted.values()), default=0)
    for binding, (_, now) in found.items():
        is_kept = binding.name not in wanted and binding.start_afresh is None
        if is_kept and (binding in others or now.step > step):
            raise _in_the_way(binding, f"is not in the checkpoint, and has had {now.step} steps")
    commit(bool(trained) or any(each.has_trained for each in bindings))
    for binding, (table, standing) in found.items():
        if standing.has_session and (binding.name in wanted or not binding.is_open):
            table.abort()
    for client, own in due.items():
        _load(client, own)
    for binding in bindings:
        if binding.name not in wanted and binding.start_afresh is not None:
            binding.start_afresh()


def _in_the_way(binding: Binding[Any], why: str) -> StepwireError:
    return error(
        Code.CONFIG_MISMATCH,
        f"table {binding.name!r} {why}, so nothing was restored; check the directory and the "
        f"prefix, or give up its rows with client.drop({binding.name!r}) before distribute()",
    )


def _found(binding: Binding[Any]) -> BaseTable | None:
    try:
        return BaseTable(binding.find())
    except StepwireError as failure:
        if failure.code not in (*BROKEN, "unknown_table"):
            raise
    return None


def _await_idle(
    bindings: Sequence[Binding[Any]], patience: float
) -> dict[Binding[Any], tuple[BaseTable, Standing]]:
    """The ranks of a job that has died may seem to be connected for a while."""
    found, end = {}, time.monotonic() + patience
    for binding in bindings:
        if (table := _found(binding)) is None:
            continue
        standing = first = Standing.of(table._remote)
        while standing.has_connected_rank or binding.is_in_another_run(standing):
            if standing.step > first.step + 1 or time.monotonic() > end:
                raise error(
                    Code.TABLE_IN_USE,
                    f"a job that is still connected is training table {binding.name!r}, so nothing "
                    "was restored; stop it or close its client, or give this job another prefix. "
                    "If its machine has died, the servers notice that within 35 s",
                )
            time.sleep(_RETRY_SECONDS)
            standing = Standing.of(table._remote)
        found[binding] = table, standing
    return found


def _are_held(client: Client, tables: list[Restored]) -> bool:
    """All are loaded or none, since a loaded table goes on only beside those of the same load."""
    doubted = {t["name"] for shard in client.stats() for t in shard["tables"] if t["doubted"]}
    for binding, wanted, _ in tables:
        if binding.name in doubted or (table := _found(binding)) is None:
            return False
        try:
            if (table.version, table.step) != (wanted.version, wanted.clock):
                return False
        except StepwireError as failure:
            if failure.code not in (*BROKEN, "step_mismatch"):
                raise
            return False
    return True


def _load(client: Client, tables: list[Restored]) -> None:
    def load() -> None:
        described, rows = [each.table for each in tables], sum(each.table.rows for each in tables)
        load_tables(
            client._cluster, described, lambda at: tables[at].parts(), True, "restoring", rows
        )

    try:
        load()
    except StepwireError as failure:
        if failure.code != "config_mismatch":
            raise
        for binding, wanted, _ in tables:
            if (table := _found(binding)) and not table._remote.settings.differences(
                wanted.settings
            ):
                continue
            client.drop(binding.name)
        load()
    finally:
        client._known_tables.forget()
