"""The one thread that owns every connection, session and table."""

from libc.stdint cimport INT64_MAX, int64_t, uint32_t, uint64_t

from csrc.base cimport Node, Profile, Spinner
from csrc.system cimport now_ns
from stepwire.log._writer cimport LogWriter
from stepwire.server.net._connection cimport ClientConnection
from stepwire.server.net._dispatch cimport Dispatcher
from stepwire.server.net._scratch cimport Scratch
from stepwire.transports._links cimport Link
from stepwire.transports.native cimport POLLIN

import functools
import logging
import select

from stepwire.server.net._scheduler import run_logging_faults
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
    # A step of many ranks takes longer, and a doorbell costs more than all the rest of a small
    # request. So with many connections the time is this much for each.
    QUIET_NS_EACH = 30_000
    # A shorter pause is only the gap between two chunks, and work begun in it delays the second.
    IDLE_NS = 100_000

READING_TOKEN = "this client has the server's reading token; to change anything, give the other one"

log = logging.getLogger("stepwire")


cdef class IdleWork:
    """Work that is worth doing only while no request waits."""

    cdef bint do_some(self) noexcept nogil:
        """Returns soon, since a request may have come. False if there was nothing to do."""
        return False


cdef class Loop:
    """Other threads reach the loop through its scheduler and admit() alone.

    It calls `on_drop` with each connection that ends, and `on_attention` after a round in which the
    storage has asked for that. No reply goes out while `log_writer` owes a sync. With `read_only`,
    which says why, no client may change anything.
    """

    cdef object __weakref__
    cdef Dispatcher dispatcher
    cdef Scratch scratch
    cdef IdleWork idle_work
    cdef LogWriter log_writer
    cdef object scheduler, limits, on_drop, on_attention, epoll
    cdef set connections
    cdef str read_only
    cdef dict by_channel
    cdef int epoll_fd
    cdef int64_t stall_ticks_max
    cdef int64_t timers_due_ns, quiet_ns
    cdef uint64_t last_number
    cdef Py_ssize_t arriving
    cdef bint stopping, dropped_since_tick
    cdef Node everyone, awake

    def __cinit__(
        self, scheduler, Dispatcher dispatcher not None, limits, *, IdleWork idle_work not None,
        on_drop, on_attention, LogWriter log_writer, str read_only,
    ):
        self.scheduler, self.connections = scheduler, scheduler.connections
        self.dispatcher, self.scratch = dispatcher, dispatcher.scratch
        self.limits, self.stall_ticks_max = limits, limits.stall_seconds
        self.idle_work, self.on_drop, self.on_attention = idle_work, on_drop, on_attention
        self.log_writer, self.read_only = log_writer, read_only
        self.by_channel = {}
        self.timers_due_ns = INT64_MAX
        self.everyone.init(NULL)
        self.awake.init(NULL)
        self.epoll = select.epoll()
        self.epoll_fd = self.epoll.fileno()
        close_in_children(self)
        if self.watch(EPOLL_CTL_ADD, scheduler.bell, POLLIN, NULL) < 0:
            raise OSError("cannot add a descriptor to epoll")

    def count_connections(self):
        """The count includes those that admit() has yet to hand over."""
        return len(self.connections) + self.arriving

    def admit(self, Link link not None):
        """Has the loop's thread adopt the link."""
        self.scheduler.post(functools.partial(self._arrive, link))
        self.arriving += 1

    def _arrive(self, Link link):
        try:
            self.adopt(link)
        except BaseException:
            link.close_without_waiting()
            raise
        finally:
            self.arriving -= 1

    def has_channel(self, channel):
        return channel in self.by_channel

    def adopt(self, Link link not None):
        """Serves a link whose hello has succeeded. Only the loop's thread may call this."""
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
        self.by_channel[link.channel] = connection
        self.count_quiet_time()
        if self.log_writer is not None:
            connection.link.awaits_sync = &self.log_writer.appender.owes_sync
        connection.read_only = self.read_only
        if connection.link.is_read_only and self.read_only is None:
            connection.read_only = READING_TOKEN
        connection.events = POLLIN
        connection.awake_list = &self.awake
        self.everyone.append(&connection.in_all)
        connection.wake()

    def run(self):
        """Serves until the scheduler is stopped."""
        with nogil:
            self.serve_until_stopped()
        self.close()

    def serve_ready(self):
        """Does what can be done now, in place of run(), for a caller that orders the events."""
        self.run_due()
        self.poll(0)
        while not self.awake.alone():
            self.serve_awake(0)
            self.sync_log(0)
            self.attend()
            self.rest_all()
            self.poll(0)

    def close(self):
        for connection in list(self.connections):
            (<ClientConnection>connection).link.flush()
            self.drop(<void*>connection)
        self.dispatcher = self.on_drop = self.on_attention = None
        self.scheduler.close()
        self.abandon()

    def abandon(self):
        self.epoll.close()

    cdef count_quiet_time(self):
        self.quiet_ns = max(<int64_t>QUIET_NS, QUIET_NS_EACH * len(self.connections))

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
        spinner.may_move = True
        while not self.stopping:
            busy = self.serve_awake(now)
            self.sync_log(now)
            self.attend()
            began, now = now, now_ns()
            if busy:
                spinner.found_work(began)
                profile.busy += now - began
                served = now
            sleepy = not busy and not spinner.spin(now)
            if (sleepy or now - served > IDLE_NS) and self.idle_work.do_some():
                sleepy, now = False, now_ns()
            if sleepy:
                self.rest_all()
            if now >= self.timers_due_ns:
                self.run_due()
            if self.awake.alone() or now - polled > POLL_EVERY_NS:
                self.poll(self.sleep_ms(now) if sleepy and self.awake.alone() else 0)
                now = polled = now_ns()
            if now - ticked > <int64_t>TICK_MS * 1_000_000:
                ticked = now
                self.tick()

    cdef inline void attend(self) noexcept nogil:
        if self.scratch.storage.shared.watching.wants_attention:
            self.scratch.storage.shared.watching.wants_attention = False
            self.call_on_attention()

    cdef void call_on_attention(self) noexcept with gil:
        run_logging_faults(self.on_attention)

    cdef inline bint owes_sync(self) noexcept nogil:
        return self.log_writer is not None and self.log_writer.appender.owes_sync

    cdef void sync_log(self, int64_t now) noexcept nogil:
        if not self.owes_sync():
            return
        # Other sessions' steps that have come meanwhile share the sync.
        self.poll(0)
        self.serve_awake(now)
        self.log_writer.sync_now()

    cdef int sleep_ms(self, int64_t now) noexcept nogil:
        return min(max((self.timers_due_ns - now) // 1_000_000 + 1, 0), <int64_t>TICK_MS)

    cdef void run_due(self) noexcept with gil:
        seconds = self.scheduler.run_due()
        self.stopping, self.timers_due_ns = self.scheduler.is_stopping, INT64_MAX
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
            elif is_quiet(<ClientConnection>connection, now - self.quiet_ns):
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
                self.run_due()

    cdef void tick(self) noexcept nogil:
        cdef Node* node = self.everyone.next
        self.scratch.give_back(self.dropped_since_tick)
        self.dropped_since_tick = False
        while node.owner:
            (<ClientConnection>node.owner).age_bases(1)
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
        connection.link.awaits_sync = NULL
        connection.in_all.leave()
        connection.in_awake.leave()
        connection.release_all()
        connection.long_body = None
        self.watch(EPOLL_CTL_DEL, connection.link.stream.fd(), 0, NULL)
        self.connections.discard(connection)
        self.count_quiet_time()
        if self.by_channel.get(connection.link.channel) is connection:
            del self.by_channel[connection.link.channel]
        try:
            self.on_drop(connection)
        finally:
            connection.owner.close_without_waiting()
        if connection.fault:
            log.warning("dropped connection %d: %s", connection.number, connection.fault)


cdef inline bint is_quiet(ClientConnection connection, int64_t since) noexcept nogil:
    # One epoll_wait asks about every socket, so none of them is worth polling by itself.
    return not connection.link.stream.in_memory or connection.active_ns < since


cdef int64_t count_stall(ClientConnection connection) noexcept nogil:
    """For how many ticks the connection has owed bytes, or room for them, and given none."""
    cdef bint owes = connection.link.is_mid_frame() or connection.link.unsent_bytes()
    if owes and connection.link.moved_bytes == connection.moved_at_tick:
        connection.stalled_ticks += 1
    else:
        connection.stalled_ticks = 0
    connection.moved_at_tick = connection.link.moved_bytes
    return connection.stalled_ticks
