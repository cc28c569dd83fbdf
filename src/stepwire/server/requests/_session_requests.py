"""The requests by which ranks take seats and give them up, and the limit on a rank's absence."""

import logging
import secrets
from functools import partial

from stepwire.coordinator._events import Confirmed
from stepwire.coordinator._steps import Steps
from stepwire.log._notes import Happened
from stepwire.server.net._connection import ClientConnection
from stepwire.server.net._loop import Loop
from stepwire.server.net._request import Reply, Request
from stepwire.server.requests._waiting_opens import WaitingOpens
from stepwire.server.shard._catalog import Catalog
from stepwire.server.shard._served_table import ServedTable
from stepwire.store._native import NativeStore
from stepwire.wire._codes import Code
from stepwire.wire._errors import error
from stepwire.wire._messages import Abort, Confirm, Leave, Open, decode

log = logging.getLogger("stepwire")

_MODES = ("sync", "async", "half_async", "geo")


class Sessions:
    def __init__(self, catalog: Catalog, loop: Loop) -> None:
        self._catalog, self._loop = catalog, loop
        self._waiting_opens = WaitingOpens()

    def open(self, request: Request) -> Reply:
        wanted, table, connection = decode(request.body, Open), request.table, request.connection
        if not request.tag:
            raise error(Code.BAD_REQUEST, "an open needs a ticket in its frame")
        if wanted.terms.mode not in _MODES:
            raise error(Code.UNSUPPORTED, f"this server has no mode {wanted.terms.mode!r}")
        if wanted.terms.mode == "geo" and not isinstance(table.store, NativeStore):
            raise error(
                Code.UNSUPPORTED,
                "Geo adds changes to rows, and this server's store only takes gradients; use "
                "another mode",
            )
        tables = self._tables_of(table, wanted)
        for each in tables:
            if each.steps.name in self._catalog.being_loaded:
                return self._wait(request, each)
        earlier_leads = dict.fromkeys(each.lead for each in tables if each.lead.steps.session)
        others = tuple(each.steps for each in tables[1:])
        unused_id = 1 + secrets.randbits(62)
        try:
            opened = table.opens.open(wanted, others, request.tag, connection.number, unused_id)
            if isinstance(opened, Steps):
                return self._wait(request, self._catalog.named(opened.name))
        finally:
            for lead in earlier_leads.keys() - {table}:
                lead.send_ready_replies()
        connection.seats[table, wanted.rank] = request.tag
        log.info(
            "%s: rank %d opened on connection %d, with %s",
            f"table {table.steps.name!r}" + f" and {len(others):,} more" * bool(others),
            wanted.rank,
            connection.number,
            wanted.terms,
        )
        return opened

    def leave(self, request: Request) -> Reply:
        rank = decode(request.body, Leave).rank
        self._waiting_opens.cancel(request.connection, request.tag)
        self._leave(request.table, rank, request.tag, request.connection)
        return b""

    def confirm(self, request: Request) -> Reply:
        wanted, table = decode(request.body, Confirm), request.table
        if table.steps.has_seat(wanted.rank, request.tag):
            table.steps.confirm(wanted.step)
            self._catalog.journal.record(Happened(table.id, Confirmed(wanted.step)))
        return b""

    def abort(self, request: Request) -> Reply:
        abort, lead = decode(request.body, Abort), request.table.lead
        steps, session = lead.steps, lead.steps.session
        if abort.rank is None:
            steps.abort(abort.session % 2**64, abort.reason)
        elif steps.has_seat(abort.rank, request.tag):
            steps.abort(abort.session % 2**64, f"rank {abort.rank} aborted it: {abort.reason}")
        if steps.session != session:
            log.info("table %r: its session was aborted: %r", steps.name, abort.reason)
            lead.send_ready_replies()
        return b""

    def dropped(self, connection: ClientConnection) -> None:
        self._waiting_opens.cancel_all(connection)
        for (table, rank), ticket in connection.seats.items():
            self._leave(table, rank, ticket, connection)
        for table in dict.fromkeys(table for table, _ in connection.seats):
            table.send_ready_replies()

    def await_recovered_ranks(self) -> None:
        """After a recovery no rank is connected, so the time of each one's absence starts now."""
        for table in self._catalog.tables:
            for rank in table.steps.disconnected_ranks():
                self._time_absence(table, rank)

    def _tables_of(self, lead: ServedTable, wanted: Open) -> list[ServedTable]:
        tables = [lead]
        for table_id in wanted.others or ():
            if (table := self._catalog.with_id(table_id)) is None:
                raise error(
                    Code.STATE_LOST,
                    "the server no longer has one of the session's tables, as it was dropped; "
                    "create it again",
                )
            if table.steps.name <= tables[-1].steps.name:
                raise error(Code.BAD_REQUEST, "an open lists its tables once each, by name")
            tables.append(table)
        return tables

    def _wait(self, request: Request, awaited: ServedTable) -> Reply:
        try_again = partial(request.respond, partial(self.open, request))
        self._waiting_opens.add(request, awaited, try_again)
        return None

    def _leave(
        self, table: ServedTable, rank: int, ticket: int, connection: ClientConnection
    ) -> None:
        steps = table.steps
        if steps.has_seat(rank, ticket) and steps.seat(rank).connected:
            steps.leave(rank, ticket, connection.number)
            self._time_absence(table, rank)

    def _time_absence(self, table: ServedTable, rank: int) -> None:
        steps, absent = table.steps, table.steps.seat(rank)
        limit = steps.terms.rank_timeout if steps.terms else None
        if limit is None or absent.connected or absent.closed:
            return

        def fail_if_still_absent() -> None:
            # A rank that has come back, even if it has gone again, has changed its seat.
            if steps.has_seat(rank, absent.ticket) and steps.seat(rank) == absent:
                cause = f"rank {rank} has been gone for {limit:g} s, which is its rank_timeout"
                log.warning("table %r: its session has failed, because %s", steps.name, cause)
                steps.fail(Code.SESSION_FAILED, cause)
                table.send_ready_replies()

        self._loop.call_later(limit, fail_if_still_absent)
