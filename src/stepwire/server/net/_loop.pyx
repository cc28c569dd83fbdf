"""The one thread that owns every connection, session and table."""

from libc.errno cimport ECONNABORTED
from libc.stdint cimport INT64_MAX, int64_t, uint32_t, uint64_t

from csrc.base cimport Node, Profile, Spinner
from csrc.system cimport now_ns
from stepwire.log._writer cimport LogWriter
from stepwire.server.net._connection cimport ClientConnection
from stepwire.server.net._dispatch cimport Dispatcher
from stepwire.server.shard._scratch cimport Scratch
from stepwire.server.shard._early_lookups cimport look_up_next
from stepwire.transports._links cimport Link
from stepwire.transports.native cimport POLLIN

import collections
import functools
import logging
import os
import sched
import select
import threading
import time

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

cdef enum:
    EVENTS_MAX = 64
    TICK_MS = 1000
    # A later timer is looked at again after this long, so that its time fits 64 bits.
    TIMER_SECONDS_MAX = 3600
    # While rings keep the loop busy, descriptors are looked at this often.
    POLL_EVERY_NS = 20_000
    # A ring that has been quiet for this long is left to its doorbell.
    QUIET_NS = 500_000
    # A shorter pause is only the gap between two chunks, and work begun in it delays the second.
    IDLE_NS = 100_000

READING_TOKEN = "this client has the server's reading token; to change anything, give the other one"

log = logging.getLogger("stepwire")


def _no_wait(seconds):
    """A scheduler's own function would give the GIL up after each task."""


cdef class Loop:
    """Other threads reach the loop through post(), admit() and stop() alone."""

    cdef object __weakref__
    cdef Dispatcher dispatcher
    cdef Scratch scratch
    cdef LogWriter syncing_log
    cdef object limits, on_drop, epoll, posted, posting, timers
    cdef set connections
    cdef public str read_only  # If no client may change anything, this says why.
    cdef public object on_news  # It is called when a snapshot or a follower needs attention.
    cdef dict by_channel
    cdef int epoll_fd, bell
    cdef int64_t stall_ticks_max
    cdef int64_t timers_due_ns
    cdef uint64_t last_number
    cdef Py_ssize_t arriving
    cdef bint stopping, dropped_since_tick
    cdef Node everyone, awake

    def __cinit__(self, Scratch scratch not None, limits):
        self.bell = -1
        self.scratch = scratch
        self.limits = limits
        self.stall_ticks_max = limits.stall_seconds
        self.connections = set()
        self.by_channel = {}
        self.posted = collections.deque()
        self.posting = threading.RLock()
        self.timers, self.timers_due_ns = sched.scheduler(time.monotonic, _no_wait), INT64_MAX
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

    def call_later(self, double seconds, task):
        """Calls `task` once so much time has passed. For the loop's thread."""
        if self.timers is not None:
            self.timers.enter(seconds, 0, self._run_task, (task,))
            self.timers_due_ns = 0

    def _run_task(self, task):
        try:
            task()
        except Exception:
            log.exception("a task of the server's loop failed")

    def hold_replies_for(self, LogWriter writer not None):
        """No reply goes out while that log owes a sync. Call it before any link is adopted."""
        self.syncing_log = writer

    def stop(self):
        self.post(self._stop)

    def _stop(self):
        self.stopping = True

    def halt(self):
        """Stops, and sends nothing more, even for the request in hand. For the loop's thread."""
        self.stopping = True
        for connection in self.connections:
            (<ClientConnection>connection).link.failure = ECONNABORTED

    def count_connections(self):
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
            link.close_without_waiting()
            raise
        finally:
            self.arriving -= 1

    def adopt(self, Link link not None):
        """Serves a link whose hello has succeeded. For the loop's thread."""
        cdef ClientConnection replaced = self.by_channel.get(link.channel)
        if replaced is not None:
            # The client sends again what had no answer there, so any copy still to come is late.
            replaced.break_off(None)
        self.last_number += 1
        cdef ClientConnection connection = ClientConnection(
            link, self.last_number, self.scratch.workspace, self.limits.backlog_bytes
        )
        self.connections.add(connection)
        if self.watch(EPOLL_CTL_ADD, link.fd, POLLIN, <void*>connection) < 0:
            self.connections.discard(connection)
            raise OSError("cannot add a connection to epoll; check fs.epoll.max_user_watches")
        if link.channel:
            self.by_channel[link.channel] = connection
        if self.syncing_log is not None:
            connection.link.is_held = &self.syncing_log.appender.owes_sync
        connection.read_only = self.read_only
        if connection.link.is_read_only and self.read_only is None:
            connection.read_only = READING_TOKEN
        connection.events = POLLIN
        connection.awake_list = &self.awake
        self.everyone.append(&connection.in_all)
        connection.wake()

    def run(self, Dispatcher dispatcher not None, on_drop):
        """Serves until stop(). `on_drop` is called with each connection that ends."""
        self.dispatcher, self.on_drop = dispatcher, on_drop
        with nogil:
            self.serve_until_stopped()
        self.close()

    def serve_ready(self, Dispatcher dispatcher not None, on_drop):
        """In place of run(), for a caller that decides what happens when: does what can be done."""
        self.dispatcher, self.on_drop = dispatcher, on_drop
        if self.timers_due_ns != INT64_MAX:
            self.run_timers()
        self.poll(0)
        while not self.awake.alone():
            self.serve_awake(0)
            self.sync_log(0)
            self.hear_news()
            self.rest_all()
            self.poll(0)

    def close(self):
        for connection in list(self.connections):
            (<ClientConnection>connection).link.flush()
            self.drop(<void*>connection)
        self.dispatcher = self.on_drop = self.on_news = self.timers = None
        self.timers_due_ns = INT64_MAX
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
        cdef int64_t began, served = now, polled = now, ticked = now
        cdef Profile* profile = &self.scratch.storage.shared.threads.profile
        cdef bint busy, sleepy
        while not self.stopping:
            busy = self.serve_awake(now)
            self.sync_log(now)
            self.hear_news()
            began, now = now, now_ns()
            if busy:
                spinner.found_work(began)
                profile.busy += now - began
                served = now
            sleepy = not busy and not spinner.spin(now)
            if (sleepy or now - served > IDLE_NS) and self.look_up_early(profile):
                sleepy, now = False, now_ns()
            if sleepy:
                self.rest_all()
            if now >= self.timers_due_ns:
                self.run_timers()
            if self.awake.alone() or now - polled > POLL_EVERY_NS:
                self.poll(self.sleep_ms(now) if sleepy and self.awake.alone() else 0)
                now = polled = now_ns()
            if now - ticked > <int64_t>TICK_MS * 1_000_000:
                ticked = now
                self.tick()

    cdef bint look_up_early(self, Profile* profile) noexcept nogil:
        cdef int64_t before = profile.finding
        if not look_up_next(&self.scratch.workspace.shared):
            return False
        profile.busy += profile.finding - before
        return True

    cdef inline void hear_news(self) noexcept nogil:
        if self.scratch.storage.shared.watching.has_news:
            self.scratch.storage.shared.watching.has_news = False
            self.call_on_news()

    cdef void call_on_news(self) noexcept with gil:
        self._run_task(self.on_news)

    cdef inline bint owes_sync(self) noexcept nogil:
        return self.syncing_log is not None and self.syncing_log.appender.owes_sync

    cdef void sync_log(self, int64_t now) noexcept nogil:
        if not self.owes_sync():
            return
        # Other sessions' steps that have come meanwhile share the sync.
        self.poll(0)
        self.serve_awake(now)
        self.syncing_log.sync_now()

    cdef int sleep_ms(self, int64_t now) noexcept nogil:
        return min(max((self.timers_due_ns - now) // 1_000_000 + 1, 0), <int64_t>TICK_MS)

    cdef void run_timers(self) noexcept with gil:
        seconds = self.timers.run(blocking=False)
        self.timers_due_ns = INT64_MAX
        if seconds is not None:
            self.timers_due_ns = now_ns() + <int64_t>(min(seconds, TIMER_SECONDS_MAX) * 1e9)

    cdef bint serve_awake(self, int64_t now) noexcept nogil:
        """Gives each awake connection a turn. True if any of them moved a byte."""
        cdef Node* node = self.awake.next
        cdef void* connection
        cdef bint busy = False
        while node.owner:
            connection = node.owner
            busy |= self.serve(<ClientConnection>connection, now)
            node = node.next
            if (<ClientConnection>connection).link.failure:
                self.drop(connection)
            elif is_quiet(<ClientConnection>connection, now):
                self.rest(<ClientConnection>connection)
        return busy

    cdef bint serve(self, ClientConnection connection, int64_t now) noexcept nogil:
        cdef uint64_t before = connection.link.moved_bytes
        self.dispatcher.serve(connection)
        if connection.link.moved_bytes == before:
            return False
        connection.active_ns = now
        return True

    cdef void rest(self, ClientConnection connection) noexcept nogil:
        """Leaves a connection to epoll, unless it turns out to have work."""
        if not connection.streaming.alone() and not connection.link.unsent_bytes():
            return
        if self.owes_sync():
            return
        cdef int events = connection.link.prepare_sleep()
        if events == 0:
            return
        if events != connection.events:
            self.watch(EPOLL_CTL_MOD, connection.link.stream.fd(), events, <void*>connection)
            connection.events = events
        connection.in_awake.leave()

    cdef void rest_all(self) noexcept nogil:
        cdef Node* node = self.awake.next
        cdef void* connection
        while node.owner:
            connection = node.owner
            node = node.next
            self.rest(<ClientConnection>connection)

    cdef void poll(self, int timeout_ms) noexcept nogil:
        cdef epoll_event events[EVENTS_MAX]
        cdef int i
        for i in range(epoll_wait(self.epoll_fd, events, EVENTS_MAX, timeout_ms)):
            if events[i].data.ptr:
                (<ClientConnection>events[i].data.ptr).wake()
                (<ClientConnection>events[i].data.ptr).link.stream.wake(True)
            else:
                self.run_posted()

    cdef void run_posted(self) noexcept with gil:
        os.eventfd_read(self.bell)
        while self.posted and not self.stopping:
            self._run_task(self.posted.popleft())

    cdef void tick(self) noexcept nogil:
        cdef Node* node = self.everyone.next
        self.scratch.give_back(self.dropped_since_tick)
        self.dropped_since_tick = False
        while node.owner:
            if count_stall(<ClientConnection>node.owner) > self.stall_ticks_max:
                with gil:
                    (<ClientConnection>node.owner).break_off(
                        f"it stopped in mid-frame, or read nothing, for {self.stall_ticks_max} s "
                        "(the limit stall_seconds)"
                    )
            node = node.next

    cdef void drop(self, void* borrowed) noexcept with gil:
        cdef ClientConnection connection = <ClientConnection>borrowed
        connection.dropped = self.dropped_since_tick = True
        connection.link.is_held = NULL
        connection.in_all.leave()
        connection.in_awake.leave()
        connection.release_all()
        connection.long_body = None
        self.watch(EPOLL_CTL_DEL, connection.link.stream.fd(), 0, NULL)
        self.connections.discard(connection)
        if self.by_channel.get(connection.link.channel) is connection:
            del self.by_channel[connection.link.channel]
        try:
            self.on_drop(connection)
        finally:
            connection.owner.close_without_waiting()
        if connection.fault:
            log.warning("dropped connection %d: %s", connection.number, connection.fault)


cdef inline bint is_quiet(ClientConnection connection, int64_t now) noexcept nogil:
    # One epoll_wait asks about every socket, so none of them is worth polling by itself.
    return not connection.link.stream.in_memory or now - connection.active_ns > QUIET_NS


cdef int64_t count_stall(ClientConnection connection) noexcept nogil:
    """For how many ticks the connection has owed bytes, or room for them, and given none."""
    cdef bint owes = connection.link.is_mid_frame() or connection.link.unsent_bytes()
    if owes and connection.link.moved_bytes == connection.moved_at_tick:
        connection.stalled_ticks += 1
    else:
        connection.stalled_ticks = 0
    connection.moved_at_tick = connection.link.moved_bytes
    return connection.stalled_ticks
