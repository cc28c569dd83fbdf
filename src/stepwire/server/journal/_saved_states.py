"""Lets a job outlive a server whose plug-in store is durable.

The store keeps rows and clocks. For each table it also keeps a state that only the server reads:
the ids that clients know the table by, and its sessions.
"""

import logging
import secrets
from collections.abc import Callable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stepwire.coordinator._events import Event, RepairState, Started
from stepwire.coordinator._replay import redo_step, restore, summarize
from stepwire.coordinator._steps import Steps
from stepwire.log._notes import Created, Frozen, Happened, Note, Settled
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._journal import StoreJournal
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._settings import TableSettings
from stepwire.store._store import PluginStorage
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import encode

log = logging.getLogger("stepwire")

_FORMAT = 1
_NextStep = tuple[int, int, int]  # Its session, its rank, and that rank's number for it.


class _Versioned(Struct):
    format: int


class _State(_Versioned):
    server: str
    created: Created
    clock: int
    events: list[Event]
    next_step: _NextStep | None
    """The asynchronous step that was about to be applied. The store's clock says whether it was."""


class SavedStates(StoreJournal):
    """Call open() before the loop runs. If a state cannot be saved, `halt` stops the loop."""

    def __init__(self, catalog: Catalog, storage: PluginStorage, halt: Callable[[], None]) -> None:
        super().__init__()
        self.server = secrets.token_hex(16)
        """The identity that clients know the server by. open() gives back the earlier one."""
        self.failure: StepwireError | None = None
        self._catalog, self._storage, self._halt = catalog, storage, halt

    def open(self) -> None:
        states = [_decode(name, data) for name, data in self._storage.list_tables().items()]
        if len({state.server for state in states}) > 1:
            raise error(
                Code.STORE_FAILED,
                "the store lists tables of several servers; give each shard a store of its own",
            )
        try:
            self._restore(states)
        except BaseException:
            self._catalog.close()
            raise
        self._catalog.end_recovery(self)

    def stop(self) -> None:
        """Every state has been saved already."""

    def close(self) -> None:
        """The store's tables are the catalog's to close."""

    def record(self, note: Note, data: bytes = b"") -> None:
        names: list[str] = []
        match note:
            case Created():
                names = [note.name]
            case Frozen():
                names = note.tables
            case Settled():
                names = [target.name for target in note.settle.targets]
            case Happened() if lead := self._catalog.with_id(note.table):
                # The start and the end of a session change where its other tables stand.
                involves_all = isinstance(note.event, Started) or not lead.steps.session
                names = [each.name for each in (*lead.steps.others * involves_all, lead.steps)]
        for name in filter(self._catalog.has, names):
            self._save(self._catalog.named(name))

    def record_async_step(self, table: int, step: _NextStep) -> bool:
        served = self._catalog.with_id(table)
        return served is not None and self._save(served, step)

    def _save(self, table: ServedTable, next_step: _NextStep | None = None) -> bool:
        if self.failure is not None:
            return False
        steps, created = table.steps, self._catalog.describe(table)
        state = _State(_FORMAT, self.server, created, steps.clock, summarize(steps), next_step)
        try:
            self._storage.save_state(steps.name, encode(state))
        except StepwireError as failure:
            failure.message += ". The server has stopped; mend that, and start it again"
            self.failure = failure
            self._halt()
        return self.failure is None

    def _restore(self, states: list[_State]) -> None:
        catalog = self._catalog
        for state in states:
            self.server, created = state.server, state.created
            settings = TableSettings.from_json(created.settings)
            catalog.reopen(created, settings, self._storage.open(created.name, settings))
        tables = [(catalog.steps_of(state.created.name), state) for state in states]
        try:
            restore(
                [(steps, _caught_up(steps, state)) for steps, state in tables], catalog.steps_of
            )
        except KeyError as missing:
            raise error(
                Code.STORE_FAILED,
                f"the store lists a session on table {missing}, but not that table; list_tables "
                "must give every table that save_state was called for",
            ) from None
        for steps, state in tables:
            if steps.terms is not None and steps.terms.mode != "sync" and steps.session:
                if steps.clock > state.clock and state.next_step:
                    redo_step(steps, *state.next_step)
                for each in (steps, *steps.others):
                    each.set_repair_state(replace(each.repair_state, uneven=True))
            # A crash can come between two tables of a step. Those that lack it get it again.
            steps.realign(False)


def _caught_up(steps: Steps, state: _State) -> list[Event]:
    """The saved events, as they are after the steps that the store has applied since."""
    since = steps.clock - state.clock
    terms = [each.terms for each in state.events if isinstance(each, Started) and each.terms]
    if since > 0 and not (terms and terms[0].mode != "sync"):
        return [_after_steps(event, since) for event in state.events]
    if since == 0 or (since == 1 and state.next_step):
        return state.events
    log.warning(
        "table %r has lost its session: the store has %d steps, and its saved state %d",
        steps.name,
        steps.clock,
        state.clock,
    )
    return []


def _after_steps(event: Event, count: int) -> Event:
    if isinstance(event, Started):
        return replace(event, committed=event.committed + count)
    return replace(event, uneven=False) if isinstance(event, RepairState) else event


def _decode(name: str, data: bytes) -> _State:
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).format) > _FORMAT:
            raise error(
                Code.NEWER_FORMAT,
                f"the state of table {name!r} has format {version}, and this stepwire reads up to "
                f"{_FORMAT}; upgrade it",
            )
        if (state := msgspec.json.decode(data, type=_State)).created.name != name:
            raise ValueError(f"it is that of {state.created.name!r}")
    except (ValueError, RecursionError, msgspec.DecodeError) as cause:
        raise error(
            Code.STORE_FAILED,
            f"the store lists table {name!r} with a state that no server saved for it ({cause}); "
            "list_tables must give back the bytes that save_state was last given",
        ) from None
    return state
