"""Who may take a seat in a session: first opens, repeats, takeovers and new sessions."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from stepwire.coordinator._counts import counts_id
from stepwire.coordinator._events import Ended, Event, Failed, Seated, Started
from stepwire.coordinator._steps import Steps
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Open, Opened, Terms

# A table remembers the connections of this many clients, beside one for each rank.
_CLIENTS_BESIDE_RANKS = 1024
_TABLES_NAMED_MAX = 8

Apply = Callable[[Steps, Event], object]
"""Has the steps take the event."""


class Opens:
    """Decides the opens of the sessions that one table leads. It changes no steps by itself."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        # Each client's newest connection, with the least recent client first.
        self._newest_connections = OrderedDict[int, int]()

    def open(
        self,
        request: Open,
        others: tuple[Steps, ...],
        ticket: int,
        connection: int,
        unused_id: int,
        apply: Apply,
        origins: Sequence[object] = (),
    ) -> Opened | Steps:
        """Takes a seat and returns the reply, or the steps that have to change before it can.

        A new session, if one is needed, gets `unused_id`. The caller connects the seat.
        `origins` has something for each table that changes when its rows are replaced.
        """
        steps, rank, terms = self._steps, request.rank, request.terms
        if rank >= terms.world:
            raise error(Code.BAD_REQUEST, f"rank {rank} is outside world {terms.world}")
        self._check_connection(request.client, connection, terms.world)
        joins = steps.session is not None and not _difference(steps, request, others)
        earlier = steps.seat(rank) if joins and steps.seat(rank).ticket else None
        self._check_not_fenced(request, ticket, earlier.ticket if earlier else 0)
        if joins and steps.repair_state.generation < request.generation:
            apply(steps, Ended())
            joins, earlier = False, None
        tables = steps, *others
        for table in (steps,) if joins else tables:
            if _waits_for_session(table, request, others, joins):
                return table.lead
        # A rank goes on with the count that it has in its job, unless it asks not to.
        job = counts_id(terms, origins)
        counted = (earlier.steps, earlier.series) if earlier else steps.count_of(job, rank)
        count, series = counted if counted and not request.restart else (0, ticket)
        _check_step(request, tables, count)

        if not joins:
            if job and terms.job is not None:
                _check_world(steps, terms, origins)
            _replace_sessions(request, tables, unused_id, job, apply)
        if not earlier or earlier.ticket != ticket:
            apply(steps, Seated(rank, ticket, request.client, count, series))
        seat, generation = steps.seat(rank), steps.repair_state.generation
        return Opened(steps.session or 0, seat.steps, seat.series, generation)

    def _check_connection(self, client: int, connection: int, world: int) -> None:
        """The first copy of an open can arrive last, even after its session has ended."""
        newest = self._newest_connections
        if connection < newest.get(client, 0):
            raise error(Code.FENCED, "this open's client has moved to a newer connection")
        newest[client] = connection
        newest.move_to_end(client)
        while len(newest) > _CLIENTS_BESIDE_RANKS + max(world, self._steps.world):
            newest.popitem(last=False)

    def _check_not_fenced(self, request: Open, ticket: int, holder: int) -> None:
        overtaken = request.restart and holder not in (0, ticket, request.restart)
        if overtaken or self._steps.is_fenced(ticket):
            raise error(
                Code.FENCED,
                f"table {self._steps.name!r}: a newer session took rank {request.rank}'s seat "
                "while this one was opening; check that no two processes use the same rank",
            )


def _replace_sessions(
    request: Open, tables: tuple[Steps, ...], session: int, job: int, apply: Apply
) -> None:
    terms = request.terms
    for lead in (table.lead for table in tables):
        if lead.session is not None:
            cause = f"no rank was connected when a job with {terms} began"
            apply(lead, Failed(Code.SESSION_FAILED, cause))
    started = Started(
        session,
        terms.world,
        tables[0].dim,
        0.0,
        terms.divisor,
        min(table.clock for table in tables) - 1,
        terms,
        [table.name for table in tables[1:]],
        max(request.generation, *(table.repair_state.generation + 1 for table in tables)),
        job,
    )
    apply(tables[0], started)


def _difference(lead: Steps, request: Open, others: tuple[Steps, ...]) -> str | None:
    """How the live session is not the one that a request with these other tables asks for."""
    if lead.terms is None:
        return f"raw session {lead.session}"
    if lead.terms != request.terms:
        return f"a session with {lead.terms}, not {request.terms}"
    if lead.others != [table.name for table in others]:
        return _session_on(lead)
    return None


def _session_on(lead: Steps) -> str:
    names = [lead.name, *lead.others]
    listed = ", ".join(map(repr, names[:_TABLES_NAMED_MAX]))
    if len(names) > _TABLES_NAMED_MAX:
        listed += f" and {len(names) - _TABLES_NAMED_MAX:,} more"
    return f"a session on {listed}, and every rank must give the same tables"


def _waits_for_session(table: Steps, request: Open, others: tuple[Steps, ...], joins: bool) -> bool:
    """Whether the table's live session has to end first. Raises if it is another job's."""
    lead = table.lead
    if lead.session is None:
        return False
    if lead.terms is not None:
        if not joins and not lead.has_connected_rank():
            return False  # The session's job has gone, so the session is replaced.
        if request.rank < lead.world:
            seat = lead.seat(request.rank)
            may_reopen = joins and lead.terms.mode != "sync"
            if seat.client == request.client and seat.closed and not may_reopen:
                return True  # The client has closed this session, and is opening the next.
    if joins:
        return False
    holder = _difference(lead, request, others) or _session_on(lead)
    raise error(
        Code.CONFIG_MISMATCH,
        f"table {table.name!r} is in use by {holder}; close that session, or end it with "
        "table.abort()",
    )


def _check_world(lead: Steps, terms: Terms, origins: Sequence[object]) -> None:
    """Other ranks would start from 0, and so send again what the job has had applied."""
    for job in lead.jobs():
        is_resized = job.terms.job == terms.job and job.terms.world != terms.world
        is_half_done = not job.is_finished and any(steps for steps, _ in job.counts.values())
        if is_resized and is_half_done and job.counts_id == counts_id(job.terms, origins):
            raise error(
                Code.CONFIG_MISMATCH,
                f"table {lead.name!r}: job {terms.job!r} has not finished, and has counted its "
                f"batches for world={job.terms.world}, not {terms.world}; go on with that world, "
                "or give a new job to start from 0",
            )


def _check_step(request: Open, tables: tuple[Steps, ...], seat_steps: int) -> None:
    if request.step is None:
        return
    if request.terms.mode == "sync":
        lowest = min(tables, key=lambda table: table.clock)
        # A repair may yet take a step away. The rank then judges the result itself.
        if 0 <= lowest.clock - request.step <= (2 if lowest.undo_session else 1):
            return
        where = f"table {lowest.name!r} has committed {lowest.clock} steps"
    else:
        if request.step <= seat_steps:
            return
        where = f"its seat in this job on table {tables[0].name!r} has had {seat_steps} steps"
    raise step_mismatch(where, request.rank, request.step)


def step_mismatch(where: str, rank: int, step: int) -> StepwireError:
    return error(
        Code.STEP_MISMATCH,
        f"{where}, so rank {rank} cannot start at step {step}; leave out step= to start where the "
        "table is",
    )
