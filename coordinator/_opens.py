"""Who may take a seat in a session: first opens, repeats, takeovers and new sessions."""

from collections import OrderedDict

from stepwire.coordinator._events import Ended, Event, Seated, Started
from stepwire.coordinator._steps import Steps
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Open, Opened

# So many take the loop a second or so. A dead rank leaves shards at most 65,536 steps apart.
LEVEL_STEPS_MAX = 1 << 20
# A table remembers the connections of this many clients, beside one for each rank.
_CLIENTS_BESIDE_RANKS = 1024
_TABLES_NAMED_MAX = 8


class Opens:
    """Those of the sessions that one table leads."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._newest_connections = OrderedDict[int, int]()  # By client, least recent first.

    def open(
        self, request: Open, others: tuple[Steps, ...], ticket: int, connection: int, unused_id: int
    ) -> Opened | Steps:
        """Takes a seat and returns the reply, or the steps that have to change before it can.

        A new session, if one is needed, gets `unused_id`.
        """
        steps, rank, terms = self._steps, request.rank, request.terms
        if rank >= terms.world:
            raise error(Code.BAD_REQUEST, f"rank {rank} is outside world {terms.world}")
        self._check_connection(request.client, connection, terms.world)
        joins = steps.session is not None and not _difference(steps, request, others)
        earlier = steps.seat(rank) if joins and steps.seat(rank).ticket else None
        self._check_not_fenced(request, ticket, earlier.ticket if earlier else 0)
        if joins and steps.repair_state.generation < request.generation:
            steps.end()
            self._report(Ended())
            joins, earlier = False, None
        tables = steps, *others
        for table in (steps,) if joins else tables:
            if _waits_for_session(table, request, others, joins):
                return table.lead
        if self._waits_to_level(request):
            return steps
        # A rank that takes a seat over goes on with its count of steps, unless it asks not to.
        counted = earlier if not request.restart else None
        _check_step(request, tables, counted.steps if counted else 0)

        if not joins:
            self._replace_sessions(request, others, unused_id)
        if earlier:
            steps.leave(rank, earlier.ticket, earlier.connection)
        if not earlier or earlier.ticket != ticket:
            count, series = (counted.steps, counted.series) if counted else (0, ticket)
            steps.take_seat(seated := Seated(rank, ticket, request.client, count, series))
            self._report(seated)
        steps.connect(rank, connection)
        steps.commit_empty_steps(_level_of(request))
        seat, standing, session = steps.seat(rank), steps.repair_state, steps.started().session
        return Opened(
            session, steps.clock, seat.steps, seat.series, standing.uneven, standing.generation
        )

    def _check_connection(self, client: int, connection: int, world: int) -> None:
        """The first copy of an open can arrive last, even after its session has ended."""
        newest = self._newest_connections
        if connection < newest.get(client, 0):
            raise error(Code.FENCED, "this open's client has moved to a newer connection")
        newest[client] = connection
        newest.move_to_end(client)
        while len(newest) > _CLIENTS_BESIDE_RANKS + max(world, self._steps.started().world):
            newest.popitem(last=False)

    def _check_not_fenced(self, request: Open, ticket: int, holder: int) -> None:
        overtaken = request.restart and holder not in (0, ticket, request.restart)
        if overtaken or ticket in self._steps.fenced:
            raise error(
                Code.FENCED,
                f"table {self._steps.name!r}: a newer session took rank {request.rank}'s seat "
                "while this one was opening; check that no two processes use the same rank",
            )

    def _waits_to_level(self, request: Open) -> bool:
        missing_steps = _level_of(request) - self._steps.clock
        if missing_steps > LEVEL_STEPS_MAX:
            raise too_far_behind(self._steps.name)
        return missing_steps > 0 and self._steps.is_paused

    def _replace_sessions(self, request: Open, others: tuple[Steps, ...], session: int) -> None:
        steps, terms, tables = self._steps, request.terms, (self._steps, *others)
        for lead in (table.lead for table in tables):
            if lead.session is not None:
                lead.abort(lead.session, f"no rank was connected when a job with {terms} began")
        started = Started(
            session,
            terms.world,
            steps.dim,
            0.0,
            terms.divisor,
            min(table.clock for table in tables) - 1,
            terms,
            None if request.others is None else [table.name for table in others],
            max(request.generation, *(table.repair_state.generation + 1 for table in tables)),
        )
        steps.start(started, others)
        self._report(started)

    def _report(self, event: Event) -> None:
        if self._steps.on_event is not None:
            self._steps.on_event(event)


def too_far_behind(name: str) -> StepwireError:
    return error(
        Code.LIMIT_EXCEEDED,
        f"this shard of table {name!r} is over {LEVEL_STEPS_MAX:,} steps behind another; save the "
        "table and load it, to bring them level",
    )


def _level_of(request: Open) -> int:
    """The clock that an open brings the table up to. In frames version 2 a repair does that."""
    return request.level if request.terms.mode == "sync" and request.others is None else 0


def _difference(lead: Steps, request: Open, others: tuple[Steps, ...]) -> str | None:
    """How the live session is not the one that a request with these other tables asks for."""
    if lead.terms is None:
        return f"raw session {lead.session}"
    if lead.terms != request.terms:
        return f"a session with {lead.terms}, not {request.terms}"
    if lead.others != others:
        return _session_on(lead)
    if (lead.started().others is None) != (request.others is None):
        return "a session whose ranks run another release of stepwire than this one"
    return None


def _session_on(lead: Steps) -> str:
    names = [repr(table.name) for table in (lead, *lead.others)]
    more = f" and {len(names) - _TABLES_NAMED_MAX:,} more" * (len(names) > _TABLES_NAMED_MAX)
    listed = ", ".join(names[:_TABLES_NAMED_MAX])
    return f"a session on {listed}{more}, and every rank must give the same tables"


def _waits_for_session(table: Steps, request: Open, others: tuple[Steps, ...], joins: bool) -> bool:
    """Whether the table's live session has to end first. Raises if it is another job's."""
    lead = table.lead
    if lead.session is None:
        return False
    if lead.terms is not None:
        if not joins and not lead.has_connected_rank():
            return False  # Its job has gone, so it is replaced.
        if request.rank < lead.world:
            seat = lead.seat(request.rank)
            may_reopen = joins and lead.terms.mode != "sync"
            if seat.client == request.client and seat.closed and not may_reopen:
                return True  # This client has closed it, and is opening the next.
    if joins:
        return False
    holder = _difference(lead, request, others) or _session_on(lead)
    raise error(
        Code.CONFIG_MISMATCH,
        f"table {table.name!r} is in use by {holder}; close that session, or end it with "
        "table.abort()",
    )


def _check_step(request: Open, tables: tuple[Steps, ...], seat_steps: int) -> None:
    if request.step is None:
        return
    if request.terms.mode == "sync":
        lowest = min(tables, key=lambda table: table.clock)
        # A repair may yet take a step away. The rank then judges the result itself.
        may_go_back = request.others is not None and lowest.undo_session != 0
        if 0 <= lowest.clock - request.step <= 1 + may_go_back:
            return
        where = f"table {lowest.name!r} has committed {lowest.clock} steps"
    else:
        if request.step <= seat_steps:
            return
        where = f"its seat in this session on table {tables[0].name!r} has had {seat_steps} steps"
    raise step_mismatch(where, request.rank, request.step)


def step_mismatch(where: str, rank: int, step: int) -> StepwireError:
    return error(
        Code.STEP_MISMATCH,
        f"{where}, so rank {rank} cannot start at step {step}; leave out step= to start where the "
        "table is",
    )
