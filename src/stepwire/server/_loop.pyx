"""The one thread that owns every connection, session and table."""

from libc.errno cimport ECONNABORTED
from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.base cimport Node, Spinner, now_ns
from stepwire.coordinator._steps cimport Workspace
from stepwire.server._connection cimport Connection
from stepwire.server._dispatch cimport Dispatcher
from stepwire.transports._link cimport Link
from stepwire.transports._stream cimport POLLIN

import collections
import functools
import logging
import os
import select
import threading

from stepwire.transports._forks import close_in_children

cdef extern from "<sys/epoll.h>" nogil:
    ctypedef union epoll_data_t:
        void* ptr

    cdef struct epoll_event:
        uint32_t events
        epoll_data_t data

    enum:
        EPOLL_CTL_ADD
        EPOLL_CTL_MOD
        EPOLL_CTL_DEL

    int epoll_ctl(int epoll, int operation, int fd, epoll_event* event)
    int epoll_wait(int epoll, epoll_event* events, int count, int timeout_ms)

cdef extern from *:
    """
    #include <malloc.h>
    #ifndef __GLIBC__
    #define malloc_trim(pad) 0
    #endif
    """
    int malloc_trim(size_t pad) noexcept nogil

cdef enum:
    EVENTS_MAX = 64
    TICK_MS = 1000
    # While rings keep the loop busy, descriptors are looked at this often.
    POLL_EVERY_NS = 20_000
    # A ring that has been quiet for this long is left to its doorbell.
    QUIET_NS = 500_000

log = logging.getLogger("stepwire")


cdef class Loop:
    """Other threads reach the loop through post(), admit() and stop() alone."""

    cdef object __weakref__
    cdef Dispatcher dispatcher
    cdef Workspace workspace
    cdef object limits, on_drop, epoll, posted, posting
    cdef set connections
    cdef int epoll_fd, bell
    cdef int64_t stall_ticks_max
    cdef uint64_t last_number
    cdef Py_ssize_t arriving
    cdef bint stopping, dropped_since_tick
    cdef Node everyone, awake

    def __cinit__(self, Workspace workspace not None, limits):
        self.bell = -1
        self.workspace = workspace
        self.limits = limits
        self.stall_ticks_max = limits.stall_seconds
        self.connections = set()
        self.posted = collections.deque()
        self.posting = threading.RLock()
        self.everyone.init(NULL)
        self.awake.init(NULL)
        self.epoll = select.epoll()
        self.epoll_fd = self.epoll.fileno()
        self.bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        close_in_children(self)
        if self.watch(EPOLL_CTL_ADD, self.bell, POLLIN, NULL) < 0:
            raise OSError("cannot add a descriptor to epoll")

    def post(self, task):
        """Has the loop's thread call `task`, unless the loop has stopped."""
        with self.posting:
            if self.bell >= 0:
                self.posted.append(task)
                os.eventfd_write(self.bell, 1)

    def stop(self):
        self.post(self._stop)

    def _stop(self):
        self.stopping = True

    def halt(self):
        """Stops, and sends nothing more, even for the request in hand. For the loop's thread."""
        self.stopping = True
        for connection in self.connections:
            (<Connection>connection).link.failure = ECONNABORTED

    @property
    def connection_count(self):
        """With those that admit() has yet to hand over."""
        return len(self.connections) + self.arriving

    def admit(self, Link link not None):
        """Has the loop's thread adopt the link."""
        self.post(functools.partial(self._arrive, link))
        self.arriving += 1

    def _arrive(self, Link link):
        try:
            self.adopt(link)
        except BaseException:
            link.stream.close()
            raise
        finally:
            self.arriving -= 1

    def adopt(self, Link link not None):
        """Serves a link whose hello has succeeded. For the loop's thread."""
        self.last_number += 1
        cdef Connection connection = Connection(
            link, self.last_number, self.workspace, self.limits.backlog_bytes
        )
        self.connections.add(connection)
        if self.watch(EPOLL_CTL_ADD, link.stream.fd, POLLIN, <void*>connection) < 0:
            self.connections.discard(connection)
            raise OSError("cannot add a connection to epoll; check fs.epoll.max_user_watches")
        connection.events = POLLIN
        connection.awake_list = &self.awake
        self.everyone.append(&connection.in_all)
        connection.rouse()

    def run(self, Dispatcher dispatcher not None, on_drop):
        """Serves until stop(). `on_drop` is called with each connection that ends."""
        self.dispatcher, self.on_drop = dispatcher, on_drop
        with nogil:
            self.serve_until_stopped()
        self.close()

    def serve_ready(self, Dispatcher dispatcher not None, on_drop):
        """In place of run(), for a caller that decides what happens when: does what can be done."""
        self.dispatcher, self.on_drop = dispatcher, on_drop
        self.poll(0)
        while not self.awake.alone():
            self.serve_awake(0)
            self.rest_all()
            self.poll(0)

    def close(self):
        for connection in list(self.connections):
            (<Connection>connection).link.flush()
            self.drop(<void*>connection)
        self.dispatcher = self.on_drop = None
        with self.posting:
            self.abandon()

    def abandon(self):
        self.epoll.close()
        self.posted.clear()
        if self.bell >= 0:
            os.close(self.bell)
            self.bell = -1

    cdef int watch(self, int operation, int fd, int events, void* owner) noexcept nogil:
        cdef epoll_event event
        event.events = events
        event.data.ptr = owner
        return epoll_ctl(self.epoll_fd, operation, fd, &event)

    cdef void serve_until_stopped(self) noexcept nogil:
        cdef Spinner spinner = Spinner.patient()
        cdef int64_t now = now_ns()
        cdef int64_t polled = now, ticked = now
        cdef bint busy, sleepy
        while not self.stopping:
            busy = self.serve_awake(now)
            if busy:
                spinner.found_work(now)
            now = now_ns()
            sleepy = not busy and not spinner.spin(now)
            if sleepy:
                self.rest_all()
            if self.awake.alone() or now - polled > POLL_EVERY_NS:
                self.poll(TICK_MS if sleepy and self.awake.alone() else 0)
                now = polled = now_ns()
            if now - ticked > <int64_t>TICK_MS * 1_000_000:
                ticked = now
                self.tick()

    cdef bint serve_awake(self, int64_t now) noexcept nogil:
        """Gives each awake connection a turn. True if any of them moved a byte."""
        cdef Node* node = self.awake.next
        cdef void* connection
        cdef bint busy = False
        while node.owner:
            connection = node.owner
            busy |= self.serve(<Connection>connection, now)
            node = node.next
            if (<Connection>connection).link.failure:
                self.drop(connection)
            elif is_quiet(<Connection>connection, now):
                self.rest(<Connection>connection)
        return busy

    cdef bint serve(self, Connection connection, int64_t now) noexcept nogil:
        cdef uint64_t before = connection.link.moved_bytes
        self.dispatcher.serve(connection)
        if connection.link.moved_bytes == before:
            return False
        connection.active_ns = now
        return True

    cdef void rest(self, Connection connection) noexcept nogil:
        """Leaves a connection to epoll, unless it turns out to have work."""
        if not connection.streaming.alone() and not connection.link.unsent_bytes():
            return
        cdef int events = connection.link.prepare_sleep()
        if events == 0:
            return
        if events != connection.events:
            self.watch(EPOLL_CTL_MOD, connection.link.stream.fd, events, <void*>connection)
            connection.events = events
        connection.in_awake.leave()

    cdef void rest_all(self) noexcept nogil:
        cdef Node* node = self.awake.next
        cdef void* connection
        while node.owner:
            connection = node.owner
            node = node.next
            self.rest(<Connection>connection)

    cdef void poll(self, int timeout_ms) noexcept nogil:
        cdef epoll_event events[EVENTS_MAX]
        cdef int i
        for i in range(epoll_wait(self.epoll_fd, events, EVENTS_MAX, timeout_ms)):
            if events[i].data.ptr:
                (<Connection>events[i].data.ptr).rouse()
                (<Connection>events[i].data.ptr).link.stream.wake(True)
            else:
                self.run_posted()

    cdef void run_posted(self) noexcept with gil:
        os.eventfd_read(self.bell)
        while self.posted and not self.stopping:
            try:
                self.posted.popleft()()
            except Exception:
                log.exception("a task of the server's loop failed")

    cdef void tick(self) noexcept nogil:
        cdef Node* node = self.everyone.next
        if self.dropped_since_tick:
            self.dropped_since_tick = False
            malloc_trim(0)  # glibc keeps freed pages, so clients that come and go would add up.
        while node.owner:
            if count_stall(<Connection>node.owner) > self.stall_ticks_max:
                with gil:
                    (<Connection>node.owner).break_off(
                        f"it stopped in mid-frame, or read nothing, for {self.stall_ticks_max} s "
                        "(the limit stall_seconds)"
                    )
            node = node.next

    cdef void drop(self, void* borrowed) noexcept with gil:
        cdef Connection connection = <Connection>borrowed
        connection.dropped = self.dropped_since_tick = True
        connection.in_all.leave()
        connection.in_awake.leave()
        connection.release_all()
        connection.long_body = None
        self.watch(EPOLL_CTL_DEL, connection.link.stream.fd, 0, NULL)
        self.connections.discard(connection)
        try:
            self.on_drop(connection)
        finally:
            connection.link.stream.close()
        if connection.fault:
            log.warning("dropped connection %d: %s", connection.number, connection.fault)


cdef inline bint is_quiet(Connection connection, int64_t now) noexcept nogil:
    # One epoll_wait asks about every socket, so none of them is worth polling by itself.
    return not connection.link.stream.in_memory or now - connection.active_ns > QUIET_NS


cdef int64_t count_stall(Connection connection) noexcept nogil:
    """For how many ticks the connection has owed bytes, or room for them, and given none."""
    cdef bint owes = connection.link.is_mid_frame() or connection.link.unsent_bytes()
    if owes and connection.link.moved_bytes == connection.moved_at_tick:
        connection.stalled_ticks += 1
    else:
        connection.stalled_ticks = 0
    connection.moved_at_tick = connection.link.moved_bytes
    return connection.stalled_ticks
