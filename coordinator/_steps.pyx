"""One table's steps in the library, with what opens and recovery need to read and change them."""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.string cimport string

cimport stepwire.coordinator.native as native
from csrc.api cimport decoded
from csrc.base cimport Array, Budget
from stepwire.coordinator.native cimport Event, Member, MergedStep, Mode, PastSession, Sender
from stepwire.wire._codes cimport Code
from stepwire.wire.native cimport SUBMIT, WireHeader

from stepwire.coordinator._events import Closed, Failed, Remembered, SeatState, RepairState, Started
from stepwire.wire._errors import error
from stepwire.wire._messages import Report

cdef extern from *:
    const size_t kHeldBytesDefault "stepwire::Workspace::kHeldBytesDefault"

ctypedef Member* MemberPointer

cdef enum:
    # An open is only sent again within its timeout, in which few takeovers can happen.
    FENCED_MAX = 1024

HELD_BYTES_DEFAULT = kHeldBytesDefault


# Its memory goes back to a budget, so the collector must not take that away first.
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


cdef int refuse_step(void* context, const MergedStep& step, string* cause) noexcept nogil:
    return <int>Code.UNSUPPORTED


cdef void report(void* context, Event event, uint64_t subject) noexcept with gil:
    cdef Steps steps = <Steps>context
    if event == Event.kStarted:
        steps.listener(steps.started())
    elif event == Event.kRankClosed:
        steps.listener(Closed(subject))
    elif event == Event.kFailed:
        steps.listener(Failed(steps.failure, decoded(steps.core.history.find(subject).cause)))
    else:
        steps.listener(Remembered(subject, -1, decoded(steps.core.history.find(subject).cause)))


cdef string encoded(str text) except *:
    return text.encode(errors="backslashreplace")


# The chunks go back to the workspace, so the collector must not take that away first.
@cython.no_gc_clear
cdef class Steps:
    """A table's clock, the session that it leads, and its past ones. Its owner sets the sink.

    `fenced` has the tickets that have lost a seat, oldest first. `others` has the other tables of
    the session, until forget_others().
    """

    def __init__(self, str name not None, uint32_t dim, Workspace workspace not None):
        self.name, self.workspace, self.fenced, self.others = name, workspace, {}, ()
        self.core = new native.Steps(
            encoded(name), dim, &workspace.shared, native.Sink(refuse_step, NULL)
        )
        self.core.observer.context = <void*>self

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
    def repair_state(self):
        cdef Member* own = &self.core.own
        return RepairState(
            own.uneven, own.stamp, own.undo_session, own.undo_is_skip, own.epoch, own.frozen,
            own.generation,
        )

    @property
    def undo_session(self):
        """The session that made the last step, while that can be undone. Otherwise 0."""
        return self.core.own.undo_session

    def report(self):
        cdef Member* own = &self.core.own
        return Report(
            self.name, own.clock, own.skipped, own.uneven, own.stamp, own.undo_session != 0,
            own.epoch, own.frozen, own.lead != NULL,
        )

    @property
    def lead(self):
        """The steps that keep this table's live session, or these if there is none."""
        return <Steps>self.core.own.lead.observer.context if self.core.own.lead else self

    @property
    def on_event(self):
        """None, or a function that gets each of `_events.Event` as it happens, and never raises."""
        return self.listener

    @on_event.setter
    def on_event(self, listener):
        self.listener = listener
        self.core.observer.notify = NULL
        if listener is not None:
            self.core.observer.notify = report

    @property
    def dim(self):
        return self.core.own.dim

    @property
    def session(self):
        """The id of the live session, or None."""
        return self.core.session.config.session if self.core.session.is_live() else None

    @property
    def terms(self):
        """Those of the latest session, or None if that was raw."""
        return self.opened_terms if self.core.session.is_opened() else None

    @property
    def failure(self):
        """The code with which the latest session has failed, or 0."""
        return self.core.session.failure

    @property
    def world(self):
        """Of the live session, or 0."""
        return self.core.session.config.world if self.core.session.is_live() else 0

    @property
    def committed(self):
        return self.core.session.committed

    @property
    def is_paused(self):
        return self.core.own.pauses != 0

    def started(self):
        """The event that starts the latest session where it is now. Its id is 0 if it ended."""
        cdef WireHeader* config = &self.core.session.config
        terms = self.terms
        rate = config.learning_rate if terms is None else 0.0
        others = None
        if self.core.session.version > 1:
            others = [each.name for each in self.others] if self.session else []
        return Started(
            config.session, config.world, config.dim, rate, config.divisor, self.committed, terms,
            others, self.core.own.generation,
        )

    def seat(self, uint32_t rank):
        """A copy of a rank's seat in the latest session."""
        cdef native.Seat* seat = self.find_seat(rank)
        return SeatState(
            seat.ticket, seat.client, seat.connection, seat.connected, seat.closed, seat.steps,
            seat.series,
        )

    def past_sessions(self):
        """The sessions that are over, as events, oldest first."""
        cdef const PastSession* past
        cdef size_t n
        events = []
        for n in range(self.core.history.size()):
            past = &self.core.history[n]
            cause = decoded(past.cause) if past.failed else None
            events.append(Remembered(past.id, past.committed, cause))
        return events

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
        """Those that have opened and not closed, and whose connection is gone."""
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

    # The changes that follow are told to `on_event`, where they matter.

    def abort(self, uint64_t session, str cause):
        """Fails `session`, if it is still the live one."""
        if session == self.session:
            self.fail(Code.SESSION_FAILED, cause)

    def fail(self, int code, str cause):
        """Fails the live session."""
        self.core.fail(code, encoded(cause))

    def close_rank(self, uint32_t rank):
        self.find_seat(rank)
        self.core.close_rank(rank)

    def pause(self):
        """Keeps complete steps from being applied until resume(), so that the store holds still."""
        self.core.pause()

    def resume(self):
        with nogil:
            self.core.resume()

    def realign(self, bint resend):
        """Has the session follow its tables' clocks. With `resend` it drops its chunks."""
        self.core.realign(resend)

    def commit_complete(self):
        """Call this once a repair has ended, and has been recorded."""
        with nogil:
            self.core.commit_complete()

    def connect(self, uint32_t rank, uint64_t connection):
        cdef native.Seat* seat = self.find_seat(rank)
        seat.connected, seat.connection = True, connection

    def leave(self, uint32_t rank, uint64_t ticket, uint64_t connection):
        """The seat's holder is gone from this connection, and its chunks go with it."""
        if self.has_seat(rank, ticket) and self.core.roster[rank].connection <= connection:
            self.core.drop_chunks(rank)
            self.core.roster[rank].connected = False

    def commit_empty_steps(self, int64_t clock):
        """Commits empty steps until the table has had `clock`."""
        cdef WireHeader header = self.core.session.config
        cdef int status
        while self.core.own.clock < clock:
            header.step = self.core.session.committed + 1
            if not self.core.chunks.empty():
                raise error(Code.OUT_OF_ORDER, f"step {header.step} has begun, and is not empty")
            status = self.core.apply(header, 0, 0)
            if status:
                raise error(status, self.explain(status, header))

    # These do what an event says, and tell nobody.

    def start(self, started, tuple others):
        cdef native.Session session
        session.config = WireHeader(
            started.session, 0, 0, started.world, started.dim, 0, 0, 1, SUBMIT,
            started.learning_rate, started.divisor, 1,
        )
        session.committed = started.committed
        session.version = 1 if started.others is None else 2
        cdef int64_t staleness = -1
        terms = started.terms
        if terms is not None and terms.mode == "sync":
            session.mode = Mode.kSync
        elif terms is not None:
            session.mode = Mode.kGeo if terms.mode == "geo" else Mode.kAsync
            staleness = -1 if terms.staleness is None else terms.staleness
        cdef Array[MemberPointer] members
        cdef size_t n, count = len(others)
        cdef uint64_t generation = started.generation
        if not members.reserve(count):
            raise MemoryError
        for n in range(count):
            members.data()[n] = &(<Steps?>others[n]).core.own
        if self.core.start(session, staleness, native.Members(members.data(), count)):
            raise error(Code.OUT_OF_MEMORY, f"not enough memory for {started.world} seats")
        self.opened_terms, self.others = terms, others
        for n in range(count + 1):
            self.core.members()[n].generation = generation

    def end(self):
        self.core.end()

    def forget_others(self):
        """Call this once the session is over, so that it keeps no dropped table alive."""
        if not self.core.session.is_live():
            self.others = ()

    def confirm(self, int64_t step):
        self.core.confirm(step)

    def set_clock(self, int64_t clock, int64_t skipped):
        self.core.own.clock, self.core.own.skipped = clock, skipped

    def set_repair_state(self, standing):
        cdef Member* own = &self.core.own
        own.uneven, own.stamp, own.epoch = standing.uneven, standing.stamp, standing.epoch
        own.undo_session, own.undo_is_skip = standing.undo_session, standing.undo_is_skip
        own.frozen, own.generation = standing.frozen, standing.generation

    def take_seat(self, seated):
        """Fences the seat's last holder. The new one is not connected yet."""
        if earlier := self.find_seat(seated.rank).ticket:
            self.fence(earlier)
        self.core.roster.take(
            seated.rank, seated.ticket, seated.client, seated.steps, seated.series
        )

    def fence(self, uint64_t ticket):
        self.fenced[ticket] = None
        if len(self.fenced) > FENCED_MAX:
            del self.fenced[next(iter(self.fenced))]

    def remember(self, remembered):
        cdef PastSession past
        past.id, past.committed = remembered.session, remembered.committed
        past.failed, past.cause = remembered.cause is not None, encoded(remembered.cause or "")
        if not self.core.history.reserve():
            raise MemoryError
        self.core.history.add(past)

    def count_table(self, Steps table not None, bint is_skipped, uint64_t stamp):
        """Counts a step for one of the session's tables. With a stamp it can be undone."""
        self.core.count_table(&table.core.own, is_skipped, stamp)

    def count_step(self, uint32_t rank, int64_t step):
        """Counts, for the session, a step that had this rank and step in its header."""
        self.find_seat(rank)
        self.core.count_step(rank, step)

    cdef str explain(self, int status, const WireHeader& header):
        """The message for a refusal. Call it before anything else happens to the table."""
        return decoded(native.explain(self.core[0], status, header))

    cdef native.Seat* find_seat(self, uint32_t rank) except NULL:
        if rank >= self.core.session.config.world:
            raise ValueError(f"table {self.name!r} has no seat for rank {rank}")
        return &self.core.roster[rank]
