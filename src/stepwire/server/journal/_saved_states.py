"""Lets a job outlive a server whose plug-in store is durable.

The store keeps rows and clocks. For each table it also keeps a state that only the server reads:
the ids that clients know the table by, and its sessions.
"""

import logging
import secrets
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stepwire.coordinator._events import Event, Failed, RepairState, Seated, Started
from stepwire.coordinator._replay import in_order, summarize
from stepwire.log._changes import Created, Happened
from stepwire.server.journal._step_journals import StoreJournal
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._shard import Shard
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import encode

log = logging.getLogger("stepwire")

_FORMAT = 1
_NextStep = tuple[int, int, int]  # A step's session, its rank, and that rank's number for it.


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

    def __init__(self, shard: Shard, halt: Callable[[], None]) -> None:
        super().__init__()
        self.server = secrets.token_hex(16)
        """The identity that clients know the server by. open() gives back the earlier one."""
        self.failure: StepwireError | None = None
        self._shard, self._catalog, self._halt = shard, shard.catalog, halt
        self._storage = shard.catalog.storage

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
        self._shard.end_recovery(self)

    def stop(self) -> None:
        """Every state has been saved already."""

    def close(self) -> None:
        """The store's tables are the catalog's to close."""

    def record_outcome(self, tables: Sequence[ServedTable]) -> None:
        # A session's lead comes first, and is saved last: its state names the other tables.
        for table in reversed(tables):
            self._save(table)

    def record_async_step(self, lead_id: int, step: _NextStep) -> bool:
        return self._save(self._catalog.with_id(lead_id), step)

    def _save(self, table: ServedTable, next_step: _NextStep | None = None) -> bool:
        if self.failure is not None:
            return False
        steps, created = table.steps, self._catalog.as_created(table)
        events = summarize(steps.state())
        state = _State(_FORMAT, self.server, created, steps.clock, events, next_step)
        try:
            self._storage.save_state(steps.name, encode(state))
        except StepwireError as failure:
            failure.message += ". The server has stopped; mend that, and start it again"
            self.failure = failure
            self._halt()
        return self.failure is None

    def _restore(self, states: list[_State]) -> None:
        for state in states:
            self.server = state.server
            self._shard.apply(state.created)
        clocks = {table.name: table.steps.clock for table in self._catalog.tables}
        try:
            for table_id, event in in_order(_caught_up(states, clocks)):
                self._shard.apply(Happened(table_id, event))
        except KeyError as missing:
            raise error(
                Code.STORE_FAILED,
                f"the store lists a session on table {missing}, but not that table; list_tables "
                "must give every table that save_state was called for",
            ) from None


def _caught_up(states: list[_State], clocks: dict[str, int]) -> dict[int, list[Event]]:
    """Each table's saved events, as they are after the steps that the store has applied since."""
    kept = [state for state in states if _can_go_on(state, clocks[state.created.name])]
    uneven = {
        name
        for state in kept
        if (live := _live_session(state)) and _is_asynchronous(live)
        for name in (state.created.name, *(live.others or ()))
    }
    return {
        state.created.table: _after_steps(state, clocks, state.created.name in uneven)
        for state in kept
    }


def _live_session(state: _State) -> Started | None:
    last = [event for event in state.events if isinstance(event, Started | Failed)][-1:]
    return last[0] if last and isinstance(last[0], Started) else None


def _is_asynchronous(session: Started) -> bool:
    return session.terms is not None and session.terms.mode != "sync"


def _can_go_on(state: _State, clock: int) -> bool:
    since, live = clock - state.clock, _live_session(state)
    if since == 0 or (since == 1 and state.next_step):
        return True
    if since > 0 and not (live and _is_asynchronous(live)):
        return True
    log.warning(
        "table %r has lost its session: the store has %d steps, and its saved state %d",
        state.created.name,
        clock,
        state.clock,
    )
    return False


def _after_steps(state: _State, clocks: dict[str, int], is_uneven: bool) -> list[Event]:
    name, live, events = state.created.name, _live_session(state), []
    since = clocks[name] - state.clock
    for event in state.events:
        if event is live and live.terms is not None and live.terms.mode == "sync":
            # A crash can come between two tables of a step. Those that lack it get it again.
            lowest = min(clocks[each] for each in (name, *(live.others or ())))
            event = replace(live, committed=lowest - 1)
        elif event is live:
            event = replace(live, committed=live.committed + since)
        elif isinstance(event, Seated) and since and state.next_step:
            _, rank, step = state.next_step
            event = replace(event, steps=step + 1) if event.rank == rank else event
        elif isinstance(event, RepairState) and (since or is_uneven):
            event = replace(event, uneven=is_uneven)
        events.append(event)
    return events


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
