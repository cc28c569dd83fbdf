"""One table's steps in the library, which offer their state and take events."""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.string cimport string
from libcpp.vector cimport vector

cimport stepwire.coordinator.native as native
from csrc.api cimport decoded
from csrc.base cimport Array, Budget, span
from csrc.kernels cimport peak_of
from csrc.merge cimport Rows
from stepwire.coordinator.native cimport (
    Notice, Member, MergedStep, Mode, PastSession, RepairMove, Sender, TableStep, TableSteps
)
from stepwire.wire._codes cimport Code
from stepwire.wire.native cimport KEY_BYTES, SUBMIT, WireHeader

from stepwire.coordinator import _events as events
from stepwire.coordinator._counts import Counts
from stepwire.wire._errors import error

cdef extern from *:
    const size_t kHeldBytesDefault "stepwire::Workspace::kHeldBytesDefault"

ctypedef Member* MemberPointer

cdef enum:
    # An open is only sent again within its timeout, in which few takeovers can happen.
    FENCED_MAX = 1024

HELD_BYTES_DEFAULT = kHeldBytesDefault


# A workspace's memory goes back to a budget, so the collector must not take that away first.
@cython.no_gc_clear
cdef class Workspace:
    """The memory that tables share when one thread serves them all."""

    def __init__(self, size_t held_bytes_max):
        self.shared.held_bytes_max = held_bytes_max

    def __dealloc__(self):
        self.shared.count_in(NULL)

    cdef void count_in(self, Budget* budget, object owner) noexcept:
        """Call this before any use. `owner` keeps the budget alive."""
        self.budget_owner = owner
        self.shared.count_in(budget)


cdef class StepSink:
    """Gets what payloads do to a table's steps. This base has no rows, and keeps nothing."""

    cdef int apply(self, const MergedStep& step, string* cause) noexcept nogil:
        """Writes a merged step, or returns a code and sets `cause`."""
        return <int>Code.OK

    cdef bint hears_every_event(self) noexcept nogil:
        """If not, happened() only hears of the end of a session that leaves something to free."""
        return False

    cdef void confirmed(self, uint64_t lead_id, int64_t step) noexcept nogil:
        """Hears of a `Confirmed` event, which can come with every step."""

    def happened(self, lead_id, event):
        """Hears of any other event that a payload has caused. It must not raise."""


# The library calls back through to_sink() and notify(), with the `Steps` as its context.

cdef int to_sink(void* steps, const MergedStep& step, string* cause) noexcept nogil:
    return (<Steps>steps).sink.apply(step, cause)


cdef void notify(void* steps, Notice notice, uint64_t subject) noexcept nogil:
    if notice == Notice.kConfirmed:
        (<Steps>steps).sink.confirmed((<Steps>steps).core.own.id, subject)
    elif (<Steps>steps).sink.hears_every_event() or has_left_something(<Steps>steps):
        report(<Steps>steps, notice, subject)


cdef inline bint has_left_something(Steps steps) noexcept nogil:
    if steps.core.session.is_live():
        return False
    return steps.core.own.can_undo or steps.has_others or steps.counts_id != 0


cdef void report(Steps steps, Notice notice, uint64_t subject) noexcept with gil:
    if notice == Notice.kStarted:
        heard = steps.started()
    elif notice == Notice.kRankClosed:
        heard = events.Closed(subject)
    elif notice == Notice.kFailed:
        cause = decoded(steps.core.history.find(subject).cause)
        heard = events.Failed(steps.core.session.failure, cause)
    else:
        heard = events.Remembered(subject, -1, decoded(steps.core.history.find(subject).cause))
    steps.settle_counts()
    steps.sink.happened(steps.core.own.id, heard)


cdef string encoded(str text) except *:
    return text.encode(errors="backslashreplace")


# The chunks go back to the workspace, so the collector must not take that away first.
@cython.no_gc_clear
cdef class Steps:
    """A table's clock, the session that it leads, and its past ones.

    Payloads change them in the library. Everything else changes them by take() or replay().
    """

    def __init__(
        self, str name not None, uint32_t dim, Workspace workspace not None, StepSink sink not None
    ):
        self.name, self.workspace, self.sink = name, workspace, sink
        self.fenced = {}  # The tickets that have lost a seat, oldest first.
        self.counts = Counts(name)
        self.core = new native.Steps(
            encoded(name), dim, &workspace.shared, native.Sink(to_sink, <void*>self)
        )
        self.core.observer = native.Observer(notify, <void*>self)

    def __dealloc__(self):
        del self.core

    @property
    def clock(self):
        """The steps that the table has had."""
        return self.core.own.clock

    @property
    def skipped(self):
        return self.core.own.skipped

    @property
    def history(self):
        return self.core.own.repair.now.history

    @property
    def repair_state(self):
        cdef native.RepairState* repair = &self.core.own.repair
        return events.RepairState(
            repair.is_uneven(), repair.now.stamp, self.undo_session, repair.step_is_skip,
            repair.epoch, repair.is_frozen(), self.core.own.generation, repair.now.history,
            repair.undone.history, repair.undone.stamp,
        )

    @property
    def undo_session(self):
        """The session that made the last step, while that can be undone. Otherwise 0."""
        return self.core.own.repair.step_session if self.core.own.repair.is_undoable() else 0

    def state(self):
        cdef const PastSession* past
        cdef size_t n
        past_sessions, latest = [], None
        for n in range(self.core.history.size()):
            past = &self.core.history[n]
            cause = decoded(past.cause) if past.failed else None
            past_sessions.append(events.Remembered(past.id, past.committed, cause))
        if self.core.session.config.session:
            seats = [self.seat(rank) for rank in range(self.core.session.config.world)]
            latest = events.SessionState(self.started(), seats, self.core.session.failure)
        return events.StepsState(
            self.clock, self.skipped, self.lead.name, self.repair_state, list(self.fenced),
            self.counts.summarize(), past_sessions, latest,
        )

    @property
    def lead(self):
        """The steps that keep this table's live session, or these if there is none."""
        return <Steps>self.core.own.lead.observer.context if self.core.own.lead else self

    @property
    def others(self):
        """The names of the live session's other tables."""
        cdef size_t n
        return [decoded(self.core.members()[n].name) for n in range(1, self.core.members().size())]

    @property
    def dim(self):
        return self.core.own.dim

    @property
    def session(self):
        """The id of the live session, or None."""
        return self.core.session.config.session if self.core.session.is_live() else None

    @property
    def terms(self):
        """The terms of the latest session, or None if that was raw."""
        return self.opened_terms if self.core.session.is_opened() else None

    @property
    def world(self):
        """The ranks of the live session, or 0."""
        return self.core.session.config.world if self.core.session.is_live() else 0

    @property
    def committed(self):
        return self.core.session.committed

    def started(self):
        """The event that starts the latest session where it is now. Its id is 0 if it ended."""
        cdef WireHeader* config = &self.core.session.config
        others = self.others if self.names_others and self.core.session.is_opened() else None
        return events.Started(
            config.session, config.world, config.dim, config.learning_rate, config.divisor,
            self.committed, self.terms, others, self.core.own.generation, self.counts_id,
        )

    def seat(self, uint32_t rank):
        """A copy of a rank's seat in the latest session."""
        cdef native.Seat* seat = self.find_seat(rank)
        return events.SeatState(seat.ticket, seat.client, seat.closed, seat.steps, seat.series)

    def presence(self, uint32_t rank):
        cdef native.Seat* seat = self.find_seat(rank)
        return events.Presence(seat.connection, seat.connected)

    def count_of(self, uint64_t counts_id, uint32_t rank):
        """The steps and series that a rank has reached in a job, or None."""
        if counts_id and counts_id == self.counts_id and rank < self.world:
            if (seat := self.seat(rank)).ticket:
                return seat.steps, seat.series
        return self.counts.of(counts_id, rank)

    def jobs(self):
        """The jobs that have counts here, with the live session's as it would be kept now."""
        jobs = {job.counts_id: job for job in self.counts.summarize()}
        if self.counts_id:
            jobs[self.counts_id] = self.present_job()
        return list(jobs.values())

    def has_unnamed_job_on(self, str table):
        return bool(self.counts.unnamed_on(table))

    def is_fenced(self, ticket):
        return ticket in self.fenced

    def ranks(self):
        """The ranks that others wait for, that have never opened, and that have not closed."""
        cdef uint32_t rank
        awaited, unopened, unclosed = [], [], []
        for rank in range(self.world):
            if self.core.roster[rank].closed:
                continue
            unclosed.append(rank)
            if self.core.session.is_opened() and not self.core.roster[rank].ticket:
                unopened.append(rank)
            if native.is_awaited(self.core[0], rank):
                awaited.append(rank)
        return awaited, unopened, unclosed

    def disconnected_ranks(self):
        """The ranks that have opened and not closed, and whose connection is gone."""
        cdef uint32_t rank
        cdef native.Seat* seat
        ranks = []
        for rank in range(self.world):
            seat = &self.core.roster[rank]
            if seat.ticket and not (seat.connected or seat.closed):
                ranks.append(rank)
        return ranks

    def has_connected_rank(self):
        """Whether a rank of the live session is there, training or waiting for its close."""
        cdef bint closes_wait = not (
            self.core.roster.all_taken() or self.core.session.is_asynchronous()
        )
        cdef uint32_t rank
        for rank in range(self.world):
            seat = &self.core.roster[rank]
            if seat.connected and (closes_wait or not seat.closed):
                return True
        return False

    def has_seat(self, uint32_t rank, uint64_t ticket):
        """Whether `ticket` has this seat in the live session."""
        return rank < self.world and ticket != 0 and self.core.roster[rank].ticket == ticket

    def check_seat(self, uint64_t session, uint32_t rank, uint64_t ticket, uint64_t connection):
        """Raises what a pull of this rank's would get, unless it has its seat in `session`."""
        cdef WireHeader header = self.core.session.config
        if session == header.session and rank >= header.world:
            raise error(Code.BAD_REQUEST, f"rank {rank} is outside world {header.world}")
        header.session, header.rank, header.step = session, rank, 0
        cdef int status = native.poll_pull(self.core[0], header, Sender(ticket, connection, 0))
        if status:
            raise error(status, self.explain(status, header))

    def reserve(self, uint32_t world, size_t tables):
        """Takes the memory for a session that is about to start."""
        if not self.core.reserve(world, tables):
            raise error(Code.OUT_OF_MEMORY, f"not enough memory for {world} seats")

    def take(self, event, tuple others=()):
        """Does what the event says, and tells no sink. `Started` needs its other tables' steps."""
        self.core.observer.notify = NULL
        try:
            if isinstance(event, events.Event):
                self.take_event(event, others)
                self.settle_counts()
            else:
                self.take_table_event(event)
        finally:
            self.core.observer.notify = notify

    def replay(self, stepped, list tables not None, const unsigned char[::1] data):
        """Takes a journal's step along the path that it first took. The caller has checked it."""
        cdef vector[TableStep] parts = vector[TableStep](len(tables))
        cdef vector[Rows] chunks = vector[Rows](len(tables))
        cdef const uint64_t* keys = <const uint64_t*>&data[0]
        cdef size_t n, floats, total = sum([table.rows for table in stepped.tables])
        cdef float* sums = <float*>(&data[0] + total * KEY_BYTES)
        cdef TableStep* part
        cdef string cause
        for n, table in enumerate(stepped.tables):
            part = &parts[n]
            part.table, part.rows = &(<Steps?>tables[n]).core.own, table.rows
            part.learning_rate, floats = table.learning_rate, part.rows * part.table.dim
            part.is_skipped, part.is_undoable = table.is_skipped, table.is_undoable
            chunks[n] = Rows(keys, sums, part.rows, peak_of(sums, floats), False)
            part.chunks = span[Rows](&chunks[n], 1)
            keys += part.rows
            sums += floats
        cdef int status = self.core.replay(
            stepped.step, stepped.rank, stepped.stamp, TableSteps(parts.data(), parts.size()),
            &cause,
        )
        if status:
            raise error(status, f"cannot apply step {stepped.step} again: {decoded(cause)}")

    # Connections and pauses end with the process, so they are no events.

    def connect(self, uint32_t rank, uint64_t connection):
        """The seat's holder is on this connection, and sends its step from the start."""
        cdef native.Seat* seat = self.find_seat(rank)
        if seat.connected:
            self.core.drop_chunks(rank)
        seat.connected, seat.connection = True, connection

    def disconnect(self, uint32_t rank):
        """The seat's holder is gone, and its chunks go with it."""
        self.find_seat(rank).connected = False
        self.core.drop_chunks(rank)

    def pause(self):
        """Keeps complete steps from being applied until resume(), so that the store holds still."""
        self.core.pause()

    def resume(self):
        with nogil:
            self.core.resume()

    def commit_complete(self):
        """Applies the step that a repair has held back, if there is one."""
        with nogil:
            self.core.commit_complete()

    cdef take_event(self, event, tuple others):
        if isinstance(event, events.Started):
            self.start(event, others)
        elif isinstance(event, events.Seated):
            self.take_seat(event)
        elif isinstance(event, events.Closed):
            self.find_seat(event.rank)
            self.core.close_rank(event.rank)
        elif isinstance(event, events.Ended):
            self.core.end()
        elif isinstance(event, events.Confirmed):
            self.core.confirm(event.step)
        elif isinstance(event, events.Failed):
            self.core.fail(event.code, encoded(event.cause))
        elif isinstance(event, events.Remembered):
            self.remember(event)
        elif isinstance(event, events.Fenced):
            self.fence(event.ticket)
        elif isinstance(event, events.Interrupted):
            self.counts.keep(event)
        elif isinstance(event, events.Forgot):
            self.counts.forget_unnamed_on(event.table)
        elif isinstance(event, events.Uneven):
            self.restore(events.RepairState(uneven=True))
        else:
            self.restore(event)

    cdef take_table_event(self, event):
        cdef Member* own = &self.core.own
        if isinstance(event, events.Froze):
            self.move(RepairMove.kFreeze)
            own.repair.epoch = event.epoch
            self.core.realign(False)
        elif isinstance(event, events.Kept):
            self.move(RepairMove.kConfirm)
        elif isinstance(event, events.Thawed):
            self.move(RepairMove.kThaw)
            self.core.realign(event.resend)
        elif isinstance(event, events.Undid):
            self.move(RepairMove.kUndo)
            own.clock, own.repair.now = own.clock - 1, own.repair.undone
            if own.repair.step_is_skip:
                own.skipped -= 1
        elif isinstance(event, events.Edited):  # An undo would leave the edit in place.
            own.repair.now.chain(event.id)
            own.repair.undone.chain(event.id)
        elif isinstance(event, events.Levelled):
            self.move(RepairMove.kLevel)
            own.clock, own.skipped = event.clock, event.skipped
            own.repair.now.chain(own.clock ^ <uint64_t>own.skipped << 32)
        else:
            self.move(RepairMove.kUnevenStep if event.uneven else RepairMove.kStep)
            own.clock, own.skipped = event.clock, event.skipped
            own.repair.now.history, own.repair.now.stamp = event.history, event.stamp
            own.repair.undone = own.repair.now

    cdef move(self, RepairMove move):
        if not self.core.own.repair.allows(move):
            raise ValueError(f"a repair cannot do that to a table that has {self.repair_state}")
        self.core.own.repair.take(move)

    cdef start(self, started, tuple others):
        cdef native.Session session
        session.config = WireHeader(
            started.session, 0, 0, started.world, started.dim, 0, 0, 1, SUBMIT,
            started.learning_rate, started.divisor, 1,
        )
        session.committed = started.committed
        cdef int64_t staleness = -1
        terms = started.terms
        session.is_narrow = terms is not None and terms.is_narrow
        if terms is not None and terms.mode == "sync":
            session.mode = Mode.kSync
        elif terms is not None:
            session.mode = Mode.kGeo if terms.mode == "geo" else Mode.kAsync
            staleness = -1 if terms.staleness is None else terms.staleness
        cdef Array[MemberPointer] members
        cdef size_t n, count = len(others)
        cdef uint64_t generation = started.generation, counts_id = started.counts_id
        if not members.reserve(count):
            raise MemoryError
        for n in range(count):
            members.data()[n] = &(<Steps?>others[n]).core.own
        if self.core.start(session, staleness, native.Members(members.data(), count)):
            raise MemoryError
        self.opened_terms, self.names_others = terms, started.others is not None
        self.has_others, self.counts_id = count > 0, counts_id
        self.counted = started if counts_id else None
        for n in range(count + 1):
            self.core.members()[n].generation = generation
        if not self.names_others:  # A session of release 0.1.0 began as a raw one does.
            self.move(RepairMove.kConfirm)
            self.core.own.repair.now.stamp = 0

    cdef settle_counts(self):
        """Once a session is over, keeps its counts for the job's next."""
        if self.counts_id and not self.core.session.is_live():
            self.counts.keep(self.present_job())
            self.counts_id, self.counted = 0, None

    cdef present_job(self):
        seats = [self.seat(rank) for rank in range(self.core.session.config.world)]
        return self.counts.after(self.counted, seats)

    cdef take_seat(self, seated):
        """Fences the seat's last holder. The new one is not connected yet."""
        if earlier := self.find_seat(seated.rank).ticket:
            self.fence(earlier)
            self.disconnect(seated.rank)
        self.core.roster.take(
            seated.rank, seated.ticket, seated.client, seated.steps, seated.series
        )

    cdef fence(self, uint64_t ticket):
        self.fenced[ticket] = None
        if len(self.fenced) > FENCED_MAX:
            del self.fenced[next(iter(self.fenced))]

    cdef remember(self, remembered):
        cdef PastSession past
        past.id, past.committed = remembered.session, remembered.committed
        past.failed, past.cause = remembered.cause is not None, encoded(remembered.cause or "")
        if not self.core.history.reserve():
            raise MemoryError
        self.core.history.add(past)

    cdef restore(self, repair):
        cdef Member* own = &self.core.own
        own.repair = native.RepairState(repair.undo_session != 0, repair.uneven, repair.frozen)
        own.repair.now.history, own.repair.epoch = repair.history or 0, repair.epoch
        own.repair.now.stamp = 0 if repair.history is None else repair.stamp
        own.repair.undone.history = repair.undone_history
        own.repair.undone.stamp = repair.undone_stamp
        own.repair.step_session, own.repair.step_is_skip = repair.undo_session, repair.undo_is_skip
        own.generation = repair.generation

    cdef str explain(self, int status, const WireHeader& header):
        """The message for a refusal. Ask before anything else happens to the table."""
        return decoded(native.explain(self.core[0], status, header))

    cdef native.Seat* find_seat(self, uint32_t rank) except NULL:
        if rank >= self.core.session.config.world:
            raise ValueError(f"table {self.name!r} has no seat for rank {rank}")
        return &self.core.roster[rank]
