"""Lets a job outlive a server whose plug-in store is durable.

The store keeps rows and clocks. For each table it also keeps a state that only the server reads:
the ids that clients know the table by, and its sessions.
"""

import itertools
import logging
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stepwire.coordinator._events import (
    Event,
    Failed,
    RepairState,
    Seated,
    Started,
    Stepped,
    SteppedTable,
)
from stepwire.coordinator._replay import in_order, summarize
from stepwire.log._changes import Created, Happened, Noted
from stepwire.server.journal._step_journals import StoreJournal
from stepwire.server.shard._served_table import ServedTable
from stepwire.server.shard._shard import Shard
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Note, encode

log = logging.getLogger("stepwire")

_FORMAT = 2
_NextStep = tuple[int, int, int]  # A step's session, its rank, and that rank's number for it.


class _TableStep(NamedTuple):
    table: int
    clock: int  # The table's clock before the step.
    learning_rate: float
    keys: bytes
    sums: bytes


class _Versioned(Struct):
    format: int


class _State(_Versioned):
    server: str
    created: Created
    clock: int
    events: list[Event]
    next_step: _NextStep | None
    """The asynchronous step that was about to be applied. The store's clock says whether it was."""
    others: list[_TableStep] = []
    """That step's rows for the tables after this one, since a crash can come between two tables."""
    note: Note = Note()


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
            failures = self._restore(states)
        except BaseException:
            self._catalog.close()
            raise
        self._shard.end_recovery(self)
        for failure in failures:
            self._shard.apply(failure)

    def stop(self) -> None:
        """Every state has been saved already."""

    def close(self) -> None:
        """The store's tables are the catalog's to close."""

    def record_outcome(self, tables: Sequence[ServedTable]) -> None:
        # A session's lead comes first, and is saved last: its state names the other tables.
        for table in reversed(tables):
            self._save(table)

    def record_async_step(
        self, lead_id: int, step: _NextStep, others: list[tuple[int, int, float, bytes, bytes]]
    ) -> bool:
        return self._save(self._catalog.with_id(lead_id), step, list(map(_TableStep._make, others)))

    def _save(
        self,
        table: ServedTable,
        next_step: _NextStep | None = None,
        others: Sequence[_TableStep] = (),
    ) -> bool:
        if self.failure is not None:
            return False
        steps, created = table.steps, self._catalog.as_created(table)
        events = summarize(steps.state())
        state = _State(
            _FORMAT, self.server, created, steps.clock, events, next_step, list(others), table.note
        )
        try:
            self._storage.save_state(steps.name, encode(state))
        except StepwireError as failure:
            failure.message += ". The server has stopped; mend that, and start it again"
            self.failure = failure
            self._halt()
        return self.failure is None

    def _restore(self, states: list[_State]) -> list[Happened]:
        """Returns the failures of the sessions whose last step the store would not finish."""
        for state in states:
            self.server = state.server
            self._shard.apply(state.created)
            self._shard.apply(Noted(state.created.table, state.note))
        clocks = {table.name: table.steps.clock for table in self._catalog.tables}
        try:
            kept = [each for each in states if _can_go_on(each, clocks, self._lags(each))]
            # A step that only some tables have is not counted until it has been finished.
            torn = [each for each in kept if any(self._lags(each))]
            clocks |= {state.created.name: state.clock for state in torn}
            for table_id, event in in_order(_caught_up(kept, clocks)):
                self._shard.apply(Happened(table_id, event))
        except KeyError as missing:
            raise error(
                Code.STORE_FAILED,
                f"the store lists a session on table {missing}, but not that table; list_tables "
                "must give every table that save_state was called for",
            ) from None
        return [failure for state in torn if (failure := self._finish_step(state))]

    def _lags(self, state: _State) -> list[int]:
        """By how many steps each of the `others` is behind what the lead's clock implies."""
        since, lags = self._catalog.by_name[state.created.name].steps.clock - state.clock, []
        for each in state.others:
            if (table := self._catalog.by_id.get(each.table)) is None:
                raise KeyError(each.table)
            lags.append(each.clock + since - table.steps.clock)
        return lags

    def _finish_step(self, state: _State) -> Happened | None:
        assert state.next_step is not None
        lead, (session, rank, step) = state.created.table, state.next_step
        lacking, tables = list(itertools.compress(state.others, self._lags(state))), []
        for table, clock, rate, keys, sums in lacking:
            rows, dim = len(keys) // 8, self._catalog.with_id(table).settings.dim
            if (len(keys), len(sums)) != (8 * rows, 4 * rows * dim):
                raise _not_saved(state.created.name, "its step has the wrong size")
            tables.append(SteppedTable(table, clock, rows, dim, rate, False, False))
        data = b"".join([*(each.keys for each in lacking), *(each.sums for each in lacking)])
        try:
            self._shard.apply(Stepped(lead, session, step, 0, rank, 1, False, tables), data)
        except StepwireError as failure:
            return Happened(lead, Failed(Code.APPLY_FAILED, failure.message))
        return None


def _caught_up(kept: list[_State], clocks: dict[str, int]) -> dict[int, list[Event]]:
    """Each table's saved events, as they are after the steps that the store has applied since."""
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


def _can_go_on(state: _State, clocks: dict[str, int], lags: list[int]) -> bool:
    since, live = clocks[state.created.name] - state.clock, _live_session(state)
    if since == 0 or (since == 1 and state.next_step):
        if all(0 <= lag <= since for lag in lags):
            return True
    elif since > 0 and not (live and _is_asynchronous(live)):
        return True
    log.warning(
        "table %r has lost its session: the store has %d steps, and its saved state %d%s",
        state.created.name,
        clocks[state.created.name],
        state.clock,
        ", and the session's tables disagree" if any(lags) else "",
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
        elif isinstance(event, RepairState):
            # The store may have changed since the state was saved, so the version must be new.
            uneven = is_uneven if since or is_uneven else event.uneven
            event = replace(event, uneven=uneven, history=secrets.randbits(63), stamp=0)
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
        raise _not_saved(name, cause) from None
    return state


def _not_saved(name: str, cause: object) -> StepwireError:
    return error(
        Code.STORE_FAILED,
        f"the store lists table {name!r} with a state that no server saved for it ({cause}); "
        "list_tables must give back the bytes that save_state was last given",
    )
