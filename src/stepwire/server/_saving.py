"""A save on the server: its tables go to the client in parts, or to a share under `data_dir`."""

import dataclasses
import enum
import queue
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import numpy as np

from stepwire.server._contents import as_stored, count_rows
from stepwire.server._request import Reply, Request
from stepwire.server._transfer import Surroundings, Transfer, position_in
from stepwire.store._checkpoint import StoredTable, fill
from stepwire.store._checkpoint_writer import Draft
from stepwire.store._dump import Dump
from stepwire.store._manifest import Manifest
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import decode
from stepwire.wire._transfer_messages import Held, ShareRequest, TableState


class _Verdict(enum.Enum):
    PUBLISH = enum.auto()
    KEEP = enum.auto()
    DISCARD = enum.auto()


class Saving(Transfer):
    """Holds every table from its start until end(), or until its share has been written."""

    def __init__(self, around: Surroundings, request: Request) -> None:
        super().__init__(around, request)
        served = sorted(around.catalog.tables, key=lambda table: table.steps.name)
        self._tables, self.held = [], Held([])
        for table in served:
            around.catalog.check_group(table, self.begin.group)
            self._tables.append(stored := as_stored(table))
            settings, rows = stored.settings.to_json(), stored.store.rows
            self.held.tables.append(
                TableState(stored.name, settings, stored.clock, rows, table.synchronous, table.load)
            )
        self._dump: tuple[int, Dump] | None = None  # The client takes one table after another.
        self._verdicts: queue.SimpleQueue[_Verdict] = queue.SimpleQueue()
        self._has_writer = False
        self._after_writer: list[Callable[[Future[None]], object]] = []
        self._served = served
        around.holds.hold(served)

    def compare(self, request: Request) -> Reply:
        count_rows(request.body, 16)
        keys, fingerprints = np.frombuffer(request.body, np.uint64).reshape(2, -1)
        self._dump_for(request).compare(keys, fingerprints)
        return b""

    def get_part(self, request: Request) -> Reply:
        part = next(self._dump_for(request), None)
        return b"" if part is None else part.data

    def write_share(self, request: Request) -> Reply:
        wanted = decode(request.body, ShareRequest)
        directory = self.around.directory(wanted.name)
        if wanted.id is None or self._has_writer or len(wanted.clocks) != len(self._tables):
            raise error(Code.BAD_REQUEST, "a share is written once, with an id and all the clocks")
        tables = [
            dataclasses.replace(table, clock=max(clock, table.clock))
            for table, clock in zip(self._tables, wanted.clocks, strict=True)
        ]
        manifest = Manifest(wanted.id, [], self.begin.shard, self.begin.shards)
        self._start_work()
        self.around.in_background(partial(self._write, directory, manifest, tables), self._written)
        self._has_writer = True
        return b""

    def publish(self, request: Request, on_success: Callable[[], object]) -> Reply:
        def answer(outcome: Future[None]) -> Reply:
            outcome.result()
            on_success()
            return b""

        self._check_ready()
        if not self._has_writer:
            raise error(Code.BAD_REQUEST, "no share is waiting to be published")
        self._after_writer.append(lambda outcome: request.respond(partial(answer, outcome)))
        self._verdicts.put(_Verdict.PUBLISH)
        return None

    def end(self, published: bool, then: Callable[[], object]) -> None:
        self.ended = True
        if self._has_writer:
            self._after_writer.append(lambda _: then())
            self._verdicts.put(_Verdict.KEEP if published else _Verdict.DISCARD)
        else:
            self._release()
            then()

    def _dump_for(self, request: Request) -> Dump:
        position = position_in(self._tables, request)
        if self._dump is None or self._dump[0] != position:
            self._dump = position, Dump(self._tables[position].store)
        return self._dump[1]

    def _write(self, directory: Path, manifest: Manifest, tables: list[StoredTable]) -> None:
        """On a thread of its own."""

        def on_part(rows: int) -> None:
            if self.ended:
                raise error(Code.INTERRUPTED, "the checkpoint was given up")
            self.around.loop.post(partial(self._advance, rows))

        with Draft(directory, manifest.id) as draft:
            fill(draft, manifest, tables, on_part)
            self.around.loop.post(self._sealed)
            verdict = self._verdicts.get()
            if verdict is not _Verdict.DISCARD:
                draft.keep()
            if verdict is _Verdict.PUBLISH:
                draft.publish()

    def _sealed(self) -> None:
        self._release()
        self._finish_work()

    def _written(self, outcome: Future[None]) -> None:
        self._has_writer = False
        self._release()
        self._finish_work(outcome.exception())
        while self._after_writer:
            self._after_writer.pop(0)(outcome)

    def _release(self) -> None:
        served, self._served, self._tables, self._dump = self._served, [], [], None
        self.around.holds.release(served)
