"""Drives every shard's channel from whichever thread is waiting, with no thread of its own."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t, uint64_t
from posix.time cimport timespec
from posix.unistd cimport close, read, write

from csrc.base cimport Array, Monitor, Spinner
from csrc.system cimport now_ns
from stepwire.client.rpc._area cimport Area
from stepwire.client.rpc._call cimport Call, ShardRequest, Stage
from stepwire.client.rpc._channel cimport Channel
from stepwire.transports._links cimport Link
from stepwire.transports.native cimport POLLIN
from stepwire.wire._codes cimport Code

import os

from stepwire.transports._forks import close_in_children
from stepwire.wire._errors import error

cdef extern from "<poll.h>" nogil:
    cdef struct pollfd:
        int fd
        short events, revents

    int ppoll(pollfd* fds, unsigned long count, const timespec* timeout, const void* signals)

cdef extern from "Python.h" nogil:
    PyObject* PyTuple_GET_ITEM(PyObject* items, Py_ssize_t position)

cdef enum:
    # A signal that goes to another thread does not interrupt our sleep, so we look this often.
    SLICE_NS = 100_000_000
    # With fewer calls in flight than this, it is not worth looking for abandoned ones.
    SWEEP_CALLS_MIN = 16

cpdef enum class Outcome(int):
    REACHED = 0
    WAITING = 1
    BROKEN = 2  # A shard that the call needs has no connection.
    CLOSED = 3


cdef class Driver:
    """Among threads that wait at once, one leads: it does all the reading and writing.

    The lock is only ever taken without the GIL, and the leader lets go of it to spin or sleep.
    """

    cdef object __weakref__
    cdef tuple channels
    cdef size_t count
    cdef set in_flight  # The set keeps alive the calls whose memory the channels point into.
    cdef Py_ssize_t sweep_at
    cdef Monitor monitor
    cdef Spinner spinner
    cdef Array[pollfd] polled
    cdef int bell
    cdef size_t followers
    cdef bint led, leader_asleep
    cdef readonly bint closed, forked

    def __cinit__(self, size_t shards):
        self.bell = -1
        self.channels = tuple(Channel() for _ in range(shards))
        self.count = shards
        self.in_flight = set()
        self.sweep_at = SWEEP_CALLS_MIN
        if not self.polled.reserve(shards + 1):
            raise MemoryError
        self.bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        close_in_children(self)

    def __dealloc__(self):
        self.close_bell()

    def wait(self, Call call not None, double deadline, bint until_sent=False, bint briefly=False):
        """Starts the call if need be, and waits until `deadline`, a time.monotonic().

        Returns an `Outcome`, which is 0 on success. `briefly` ends the wait after 0.1 s.
        """
        cdef Stage goal = Stage.SENT if until_sent else Stage.ANSWERED
        cdef int64_t end = <int64_t>(min(deadline, 9e9) * 1e9)
        cdef Outcome outcome = Outcome.WAITING
        if call.done:
            return 0
        self.check_usable()
        if len(self.in_flight) >= self.sweep_at:
            self.sweep()
        self.in_flight.add(call)
        while True:
            with nogil:
                outcome = self.wait_a_slice(call, goal, end)
            if call.done:
                self.let_go(call)
            if outcome == Outcome.CLOSED:
                self.check_usable()
            if outcome != Outcome.WAITING or briefly or now_ns() >= end:
                return <int>outcome
            PyErr_CheckSignals()

    def start(self, Call call not None):
        """Puts the call in line, without waiting."""
        if not call.started:
            self.wait(call, 0)

    def cancel(self, Call call not None):
        """Lets go of the call's arrays. What has been sent may still take effect."""
        if call.done or self.forked:
            return
        with nogil:
            self.monitor.lock()
            call.has_reached(Stage.ANSWERED)  # The check notes a refusal that no waiter has seen.
            self.finish(call)
            self.wake_leader()  # Another thread may be waiting for this call.
            self.monitor.notify_all()
            self.monitor.unlock()
        self.let_go(call)

    def broken(self):
        """Returns what ended the last connection of each shard that has none."""
        cdef Channel channel
        return {
            shard: "" if channel.owner is None else channel.owner.explain()
            for shard, channel in enumerate(self.channels)
            if not channel.usable
        }

    def hang_up(self, size_t shard):
        """Closes what is left of a broken shard's connection."""
        cdef Channel channel = self.channels[shard]
        if channel.owner is not None and not channel.usable:
            channel.owner.close()

    def attach(self, size_t shard, Link link not None):
        """Gives a broken shard a new connection. Unanswered calls go out again on it."""
        cdef Channel channel = self.channels[shard]
        channel.owner = link
        with nogil:
            self.monitor.lock()
            channel.link = link.owned.get()
            channel.forget_old_link()
            channel.usable = not self.closed
            self.wake_leader()
            self.monitor.unlock()
        if self.closed:
            link.close()

    def use_area(self, Area area not None):
        """Gives the channels the area, once, before any of its arrays is used."""
        cdef Channel channel = self.channels[0]
        area.is_pinned = self.count == 1 and channel.link.stream.can_pin_area
        for channel in self.channels:
            channel.area = area

    def count_sharing_shards(self):
        """How many shards have a link over shared memory."""
        cdef Channel channel
        return sum([channel.link.stream.can_offer_area for channel in self.channels])

    @property
    def can_use_area(self):
        """Whether there is one shard, and its link is over shared memory or RDMA."""
        cdef Channel channel = self.channels[0]
        if self.count > 1 or not channel.link:
            return False
        return channel.link.stream.can_offer_area or channel.link.stream.can_pin_area

    def check_usable(self):
        if self.forked:
            raise error(
                Code.FORKED,
                "this client belongs to the parent process; call stepwire.connect() in the child",
            )
        if self.closed:
            raise error(Code.CLOSED, "the client is closed; call stepwire.connect() for a new one")

    def close(self):
        """Threads that are waiting raise. Returns the links, for the caller to close."""
        cdef size_t shard
        cdef Channel channel
        with nogil:
            self.monitor.lock()
            self.closed = True
            self.wake_leader()
            self.followers += 1
            while self.led:
                self.monitor.wait(SLICE_NS)
            self.followers -= 1
            for shard in range(self.count):
                (<Channel>self.channel(shard)).rewind()
            self.close_bell()
            self.monitor.unlock()
        self.abandon_arrays()
        return [channel.owner for channel in self.channels if channel.owner is not None]

    def abandon(self):
        self.closed = self.forked = True
        self.monitor.forget_other_threads()
        self.close_bell()

    cdef abandon_arrays(self):
        """The server may not have noticed the close, and the user may reuse the arrays at once."""
        cdef ShardRequest* request
        cdef size_t shard
        cdef Call call
        for call in list(self.in_flight):
            with nogil:
                self.monitor.lock()
                for shard in range(self.count):
                    request = &call.requests[shard]
                    if request.in_place and not request.node.alone():
                        (<Channel>self.channel(shard)).abandon(request)
                self.monitor.unlock()

    cdef let_go(self, Call call):
        if call.has_orphans:
            self.sweep_at = 0
        else:
            self.in_flight.discard(call)

    cdef sweep(self):
        """Lets go of the calls that were answered while nobody waited for them."""
        cdef bint has_orphans = False
        cdef Call call
        for call in list(self.in_flight):
            with nogil:
                self.monitor.lock()
                if not call.done and call.has_reached(Stage.ANSWERED):
                    self.finish(call)
                call.has_orphans = call.done and call.is_listed()
                self.monitor.unlock()
            if call.done and not call.has_orphans:
                self.in_flight.discard(call)
            has_orphans |= call.has_orphans
        # An orphan's buffer may be large, so each wait looks whether it is free.
        self.sweep_at = 0 if has_orphans else SWEEP_CALLS_MIN + 2 * len(self.in_flight)

    cdef void close_bell(self) noexcept nogil:
        if self.bell >= 0:
            close(self.bell)
            self.bell = -1

    cdef inline PyObject* channel(self, size_t shard) noexcept nogil:
        return PyTuple_GET_ITEM(<PyObject*>self.channels, shard)

    cdef void wake_leader(self) noexcept nogil:
        cdef uint64_t one = 1
        if self.leader_asleep:
            self.leader_asleep = False
            write(self.bell, &one, sizeof(one))

    cdef void finish(self, Call call) noexcept nogil:
        cdef size_t shard
        cdef ShardRequest* request
        cdef bint has_rows = not call.done and call.refused_by < 0
        for shard in range(self.count):
            request = &call.requests[shard]
            if call.done or request.stage == Stage.ANSWERED:
                continue
            if call.packed is None:
                (<Channel>self.channel(shard)).abandon(request)
            else:
                (<Channel>self.channel(shard)).orphan(request)
                call.has_orphans |= request.in_place
            request.stage, has_rows = Stage.CANCELLED, False
        if has_rows:
            call.spread_rows()
        call.started = call.done = True

    cdef Outcome judge(self, Call call, Stage goal) noexcept nogil:
        cdef size_t shard
        if call.has_reached(Stage.ANSWERED):
            self.finish(call)
            return Outcome.REACHED
        if call.has_reached(goal):
            return Outcome.REACHED
        if self.closed:
            return Outcome.CLOSED
        for shard in range(self.count):
            if call.requests[shard].stage == Stage.QUEUED:
                if not (<Channel>self.channel(shard)).usable:
                    return Outcome.BROKEN
        return Outcome.WAITING

    cdef Outcome wait_a_slice(self, Call call, Stage goal, int64_t end) noexcept nogil:
        cdef size_t shard
        cdef int64_t now = now_ns()
        end = min(end, now + SLICE_NS)
        self.monitor.lock()
        if not call.started:
            call.started = True
            for shard in range(self.count):
                if call.requests[shard].stage == Stage.NEW:
                    (<Channel>self.channel(shard)).enqueue(&call.requests[shard])
            self.wake_leader()
        cdef Outcome outcome = self.judge(call, goal)
        while outcome == Outcome.WAITING and self.led and now < end:
            self.followers += 1
            self.monitor.wait(end - now)
            self.followers -= 1
            outcome, now = self.judge(call, goal), now_ns()
        if outcome == Outcome.WAITING and not self.led:
            self.led = True
            outcome = self.lead(call, goal, end)
            self.led = False
            if self.followers:
                self.monitor.notify_all()
        self.monitor.unlock()
        return outcome

    cdef Outcome lead(self, Call call, Stage goal, int64_t end) noexcept nogil:
        cdef Outcome outcome
        cdef bint progressed, spinning, interrupted = False
        cdef int64_t now
        cdef size_t shard
        while True:
            progressed = False
            for shard in range(self.count):
                if (<Channel>self.channel(shard)).is_busy():
                    progressed |= (<Channel>self.channel(shard)).pump()
            now = now_ns()
            if progressed:
                self.spinner.found_work(now)
                if self.followers:
                    self.monitor.notify_all()
            outcome = self.judge(call, goal)
            if outcome != Outcome.WAITING or interrupted:
                return outcome
            if now >= end:
                self.sleep(0)  # A caller that never waits must still learn of a dead peer.
                return outcome
            self.monitor.unlock()
            spinning = progressed or self.spinner.spin(now)
            self.monitor.lock()
            if not spinning and self.judge(call, goal) == Outcome.WAITING:
                interrupted = not self.sleep(end - now)

    cdef bint sleep(self, int64_t timeout_ns) noexcept nogil:
        """Returns when a channel may have work, or another thread has. False after a signal."""
        cdef pollfd* polled = self.polled.data()
        cdef timespec timeout
        cdef uint64_t rings
        cdef size_t shard
        for shard in range(self.count):
            polled[shard] = pollfd(-1, 0, 0)
            if (<Channel>self.channel(shard)).is_busy():
                polled[shard].fd = (<Channel>self.channel(shard)).link.stream.fd()
                polled[shard].events = (<Channel>self.channel(shard)).prepare_sleep()
                if polled[shard].events == 0:
                    timeout_ns = 0
        polled[self.count] = pollfd(self.bell, POLLIN, 0)
        timeout.tv_sec, timeout.tv_nsec = 0, timeout_ns

        self.leader_asleep = True
        self.monitor.unlock()
        cdef bint interrupted = ppoll(polled, self.count + 1, &timeout, NULL) < 0 and errno == EINTR
        self.monitor.lock()
        self.leader_asleep = False

        if polled[self.count].revents:
            read(self.bell, &rings, sizeof(rings))
        for shard in range(self.count):
            if polled[shard].fd >= 0:
                (<Channel>self.channel(shard)).link.stream.wake(polled[shard].revents != 0)
        return not interrupted
