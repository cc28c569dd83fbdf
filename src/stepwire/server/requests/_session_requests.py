"""The requests by which ranks take seats and give them up, and the limit on a rank's absence."""

import logging
import secrets
from collections.abc import Iterable
from functools import partial

from stepwire.coordinator._events import Confirmed, Event, Failed, Forgot
from stepwire.coordinator._steps import Steps
from stepwire.log._changes import Happened
from stepwire.server.net._connection import ClientConnection
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._context import ServerContext
from stepwire.server.requests._waiting_opens import WaitingOpens
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._capabilities import Capability
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import Abort, Confirm, Leave, Open, decode

log = logging.getLogger("stepwire")

_MODES = ("sync", "async", "half_async", "geo")


class SessionRequests:
    """The tag of each of these requests is the ticket of its seat."""

    def __init__(self, context: ServerContext) -> None:
        self._shard, self._catalog = context.shard, context.catalog
        self._scheduler = context.scheduler
        self._waiting_opens = WaitingOpens(context.scheduler)

    def open(self, request: Request) -> Reply:
        wanted, discarded = decode(request.body, Open), self._catalog.discarded
        if awaited := discarded.keys() & {request.table_id, *wanted.others}:
            return self._wait(request, discarded[min(awaited)])
        lead = self._catalog.with_id(request.table_id)
        connection, ticket = request.connection, request.tag
        if not ticket:
            raise error(Code.BAD_REQUEST, "an open needs a ticket as its frame's tag")
        self._check_mode(wanted.terms.mode)
        tables = self._tables_of(lead, wanted)
        for table in tables:
            if self._catalog.load_of(table.name):
                return self._wait(request, table)
        others, unused_id = tuple(each.steps for each in tables[1:]), 1 + secrets.randbits(62)
        origins = [(each.lineage.model, each.lineage.load) for each in tables]
        opened = lead.opens.open(
            wanted, others, ticket, connection.number, unused_id, self._apply, origins
        )
        if isinstance(opened, Steps):
            return self._wait(request, self._catalog.by_name[opened.name])
        self._shard.connect(lead, wanted.rank, connection.number)
        self._note_seat(connection.seats, (lead.id, wanted.rank), ticket)
        log.info(
            "table %r%s: rank %d opened on connection %d, with %s",
            lead.name,
            f" and {len(others):,} more" if others else "",
            wanted.rank,
            connection.number,
            wanted.terms,
        )
        opened.lineages = [table.shown_lineage for table in tables]
        return opened

    def leave(self, request: Request) -> Reply:
        lead, rank = self._catalog.with_id(request.table_id), decode(request.body, Leave).rank
        self._waiting_opens.cancel(request.connection, request.tag)
        self._leave(request.connection, [((lead.id, rank), request.tag)])
        return b""

    def confirm(self, request: Request) -> Reply:
        lead, wanted = self._catalog.with_id(request.table_id), decode(request.body, Confirm)
        if lead.steps.has_seat(wanted.rank, request.tag):
            self._apply(lead.steps, Confirmed(wanted.step))
        return b""

    def abort(self, request: Request) -> Reply:
        table, abort = self._catalog.with_id(request.table_id), decode(request.body, Abort)
        steps = table.lead.steps
        if abort.session != steps.session:
            return b""
        if abort.rank is None:
            cause = abort.reason
        elif steps.has_seat(abort.rank, request.tag):
            cause = f"rank {abort.rank} aborted it: {abort.reason}"
        else:
            return b""
        if steps.session:
            self._apply(steps, Failed(Code.SESSION_FAILED, cause))
            log.info("table %r: its session was aborted: %r", steps.name, abort.reason)
        for lead in self._catalog.tables if abort.forget else ():
            if lead.steps.has_unnamed_job_on(table.name):
                self._apply(lead.steps, Forgot(table.name))
        return b""

    def dropped(self, connection: ClientConnection) -> None:
        self._waiting_opens.cancel_all(connection)
        self._leave(connection, connection.seats.items())

    def await_recovered_ranks(self) -> None:
        """After a recovery no rank is connected, so the time of each one's absence starts now."""
        for table in self._catalog.tables:
            for rank in table.steps.disconnected_ranks():
                self._time_absence(table.steps, rank)

    def _note_seat(
        self, seats: dict[tuple[int, int], int], seat: tuple[int, int], ticket: int
    ) -> None:
        """Whenever a connection's list has doubled, it forgets the dropped tables."""
        if seat not in seats and len(seats).bit_count() == 1:
            for gone in [each for each in seats if self._catalog.by_id.get(each[0]) is None]:
                del seats[gone]
        seats[seat] = ticket

    def _apply(self, steps: Steps, event: Event) -> None:
        self._shard.apply(Happened(self._catalog.by_name[steps.name].id, event))

    def _check_mode(self, mode: str) -> None:
        if mode not in _MODES:
            raise error(Code.UNSUPPORTED, f"this server has no mode {mode!r}")
        if mode == "geo" and Capability.ADD not in self._catalog.storage.capabilities:
            raise error(
                Code.UNSUPPORTED,
                "Geo adds changes to rows, and this server's store only takes gradients; use "
                "another mode",
            )

    def _tables_of(self, lead: ServedTable, wanted: Open) -> list[ServedTable]:
        tables = [lead]
        for table_id in wanted.others:
            if (table := self._catalog.by_id.get(table_id)) is None:
                raise error(
                    Code.STATE_LOST,
                    "the server no longer has one of the session's tables, as it was dropped; "
                    "create it again",
                )
            if table.name <= tables[-1].name:
                raise error(Code.BAD_REQUEST, "an open lists its tables once each, by name")
            tables.append(table)
        return tables

    def _wait(self, request: Request, awaited: ServedTable) -> Reply:
        self._waiting_opens.add(request, awaited, partial(request.respond, self.open, request))
        return None

    def _leave(
        self, connection: ClientConnection, seats: Iterable[tuple[tuple[int, int], int]]
    ) -> None:
        """Disconnects the seats that these tickets still hold, unless on a newer connection."""
        held = []
        for (table_id, rank), ticket in seats:
            lead = self._catalog.by_id.get(table_id)
            if lead is not None and lead.steps.has_seat(rank, ticket):
                presence = lead.steps.presence(rank)
                if presence.connected and presence.connection <= connection.number:
                    held.append((lead, rank))
        self._shard.disconnect(held)
        for lead, rank in held:
            self._time_absence(lead.steps, rank)

    def _time_absence(self, steps: Steps, rank: int) -> None:
        absent = (seat := steps.seat(rank)), steps.presence(rank)
        limit = steps.terms.rank_timeout if steps.terms else None
        if limit is None or seat.closed:
            return

        def fail_if_still_absent() -> None:
            # A rank that has come back, even if it has gone again, has changed its seat.
            if (
                steps.has_seat(rank, seat.ticket)
                and (steps.seat(rank), steps.presence(rank)) == absent
            ):
                cause = f"rank {rank} has been gone for {limit:g} s, which is its rank_timeout"
                log.warning("table %r: its session has failed, because %s", steps.name, cause)
                self._apply(steps, Failed(Code.SESSION_FAILED, cause))

        self._scheduler.call_later(limit, fail_if_still_absent)
