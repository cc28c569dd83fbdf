"""The library's connection for messages. Its waits come in slices, so that Ctrl-C can end them."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.buffer cimport PyBUF_READ, PyBuffer_FillInfo
from cpython.exc cimport PyErr_CheckSignals
from cpython.memoryview cimport PyMemoryView_GET_BUFFER, PyMemoryView_GetContiguous
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.memory cimport unique_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector
from posix.uio cimport iovec

cimport stepwire.transports.native as native
from csrc.api cimport Error
from csrc.system cimport Origin, deadline_after, now_ns
from stepwire.transports._links cimport Link
from stepwire.wire._codec cimport to_exception

import threading
import types

from stepwire._waits._locks import is_acquired_by
from stepwire.transports._links import LINGER_SECONDS
from stepwire.wire import _checks

cdef extern from "transports/binding.hpp" namespace "stepwire" nogil:
    cdef cppclass MessageLink "stepwire::MessageLink":
        Origin origin
        bint stops_for_signals
        void stop_borrowing() noexcept
        bint is_claim_in_stream() noexcept
        bint close(int64_t deadline, bint is_final) noexcept
        Error not_sent(double seconds) noexcept

    const uint32_t kMessageBytesDefault "stepwire::MessageLink::kMessageBytesDefault"
    Error not_received "stepwire::MessageLink::not_received" (double seconds) noexcept
    Error not_accepted(const string& url, double seconds) noexcept
    Error not_reached(const string& url, double seconds, const string& last_failure) noexcept

cdef extern from "transports/binding.hpp" namespace "stepwire::binding" nogil:
    ctypedef unique_ptr[MessageLink] Owned "std::unique_ptr<stepwire::MessageLink>"
    bint open_connection(
        Error* error, native.OwnedLink* link, const string& token, int64_t deadline, Owned* made
    )
    bint adopt_link(Error* error, native.OwnedLink* link, uint32_t message_bytes, Owned* made)
    bint post(Error* error, MessageLink* to, const iovec* buffers, size_t count, uint64_t* end)
    bint posted_bytes(Error* error, MessageLink* connection, uint64_t* end)
    bint wait_until_sent(
        Error* error, MessageLink* connection, uint64_t end, int64_t deadline, int* is_sent
    )
    bint wait_for_message(
        Error* error, MessageLink* connection, int64_t deadline, bint in_place, int64_t* size,
        const char** lent,
    )
    bint claim(
        Error* error, MessageLink* connection, size_t size, int64_t deadline, char** room
    )
    bint post_claimed(Error* error, MessageLink* connection, bint is_wanted, uint64_t* end)
    bint receive_into(
        Error* error, MessageLink* connection, char* message, int64_t deadline, int* is_whole
    )
    bint watch(Error* error, MessageLink* connection, int* fd)

cdef extern from "Python.h":
    int Py_MakePendingCalls() except -1

cdef enum:
    # A signal that goes to another thread does not interrupt our sleep, so we look this often.
    SLICE_NS = 100_000_000

MESSAGE_BYTES_DEFAULT = kMessageBytesDefault


cdef inline int64_t end_of_slice(int64_t deadline) noexcept nogil:
    return min(deadline, now_ns() + SLICE_NS)


cdef int fail(const Error& failure) except -1:
    # A signal's handler that raised inside a plug-in has ended its stream, and is the real cause.
    Py_MakePendingCalls()
    raise to_exception(failure)


cdef object borrow(buffer, iovec* place):
    """Sets `place` to the buffer's bytes, and returns what keeps them there."""
    if type(buffer) is bytes:
        place[0] = iovec(PyBytes_AS_STRING(buffer), PyBytes_GET_SIZE(buffer))
        return buffer
    view = PyMemoryView_GetContiguous(buffer, PyBUF_READ, b"C")
    place[0] = iovec(PyMemoryView_GET_BUFFER(view).buf, PyMemoryView_GET_BUFFER(view).len)
    return view


@cython.final
cdef class _Span:
    """Some bytes of a ring, which stays mapped for as long as anything can reach them."""

    cdef Connection connection
    cdef char* start
    cdef size_t size
    cdef bint is_read_only

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.size, self.is_read_only, flags)


cdef object view_of(Connection connection, const char* start, size_t size, bint is_read_only):
    cdef _Span span = _Span.__new__(_Span)
    span.connection, span.start = connection, <char*>start
    span.size, span.is_read_only = size, is_read_only
    return memoryview(span)


@cython.final
cdef class _Claim:
    cdef Connection connection
    cdef size_t size
    cdef double seconds
    cdef bytearray buffer  # The message is made here if the ring has no room for it.

    def __enter__(self):
        cdef MessageLink* connection = self.connection.owned.get()
        cdef int64_t deadline = deadline_after(self.seconds)
        cdef char* room = NULL
        cdef uint64_t end
        cdef Error failure
        while not room:
            PyErr_CheckSignals()
            with nogil:
                claim(&failure, connection, self.size, end_of_slice(deadline), &room)
            if failure.status:
                fail(failure)
        if connection.is_claim_in_stream():
            self.buffer = None
            return view_of(self.connection, room, self.size, False)
        # The library's own buffer could move while a view of it still exists.
        with nogil:
            post_claimed(&failure, connection, False, &end)
        self.buffer = bytearray(self.size)
        return memoryview(self.buffer)

    def __exit__(self, kind, *_):
        cdef bint is_wanted = kind is None
        cdef uint64_t end
        cdef Error failure
        if self.buffer is None:
            with nogil:
                post_claimed(&failure, self.connection.owned.get(), is_wanted, &end)
            if failure.status and is_wanted:
                fail(failure)
        elif is_wanted:
            self.connection.send(self.buffer, self.seconds)


@cython.final
cdef class Connection:
    """Whole messages, in order, in both directions. Get one from `dial` or `accept`.

    Threads may share it. A `timeout` of None is the one that was given to `dial` or `listen`. Once
    the peer has closed or died, and its last message has been received, calls raise `closed`.
    """

    cdef object __weakref__
    cdef Owned owned
    cdef double timeout
    cdef object receiving  # The lock of the one thread that may fill `incoming`.
    cdef object incoming

    def __init__(self):
        raise TypeError("get a Connection from stepwire.transports.dial(), or from accept()")

    def __dealloc__(self):
        if self.owned and self.owned.get().origin.is_inherited():
            self.owned.release()  # Threads that this child lacks may have been waiting on it.

    def send(self, message, timeout=None):
        """Sends a buffer, or a list of buffers as one message.

        After a `StepTimeout` the message is still on its way, and goes out during later calls.
        """
        cdef double seconds = self.seconds(timeout)
        cdef int64_t deadline = deadline_after(seconds)
        cdef iovec only
        cdef vector[iovec] several
        cdef const iovec* buffers = &only
        cdef size_t count = 1, i
        cdef uint64_t end = 0
        cdef int is_sent = False
        cdef Error failure
        if isinstance(message, (list, tuple)):
            message = tuple(message)
            count = len(message)
            several.resize(count)
            buffers = several.data()
            message = [borrow(message[i], &several[i]) for i in range(count)]
        else:
            message = borrow(message, &only)
        with nogil:
            if post(&failure, self.owned.get(), buffers, count, &end):
                wait_until_sent(&failure, self.owned.get(), end, end_of_slice(deadline), &is_sent)
        if is_sent:
            return
        try:
            if failure.status:
                fail(failure)
            self.await_sent(end, deadline, seconds)
        finally:
            with nogil:
                self.owned.get().stop_borrowing()

    def send_in_place(self, size, timeout=None):
        """For a `with` block, which gets a memoryview of `size` bytes to fill, and then sends it.

        An exception sends nothing. No other message may be sent meanwhile.
        """
        cdef _Claim claimed = _Claim.__new__(_Claim)
        claimed.size = size if type(size) is int and 0 <= size < 1 << 32 else _checks.integer(
            "size", size, 0, (1 << 32) - 1
        )
        claimed.connection, claimed.seconds = self, self.seconds(timeout)
        return claimed

    def flush(self, timeout=None):
        """Waits until the transport has taken every message that was sent."""
        cdef double seconds = self.seconds(timeout)
        cdef uint64_t end = 0
        cdef Error failure
        with nogil:
            posted_bytes(&failure, self.owned.get(), &end)
        if failure.status:
            fail(failure)
        self.await_sent(end, deadline_after(seconds), seconds)

    def receive(self, timeout=None):
        """The next message, as bytes. A `StepTimeout` loses nothing."""
        return self.next_message(self.seconds(timeout), False)

    def receive_in_place(self, timeout=None):
        """The next message, as a read-only memoryview that holds until the next receive.

        One that was written in place is not copied, so its sender can still change it.
        """
        message = self.next_message(self.seconds(timeout), True)
        return memoryview(message) if type(message) is bytes else message

    cdef next_message(self, double seconds, bint in_place):
        cdef int64_t deadline = deadline_after(seconds)
        if self.owned.get().origin.is_inherited():
            self.flush()  # flush() raises `forked`. A thread that we lack may hold the lock.
        if not (self.receiving.acquire(False) or is_acquired_by(self.receiving, deadline / 1e9)):
            raise to_exception(not_received(seconds))
        try:
            while not self.fill_incoming(end_of_slice(deadline), in_place):
                if now_ns() >= deadline:
                    raise to_exception(not_received(seconds))
                PyErr_CheckSignals()
            message, self.incoming = self.incoming, None
            return message
        finally:
            self.receiving.release()

    def fileno(self):
        """A descriptor for your own loop. While it is readable, call `receive(timeout=0)`."""
        cdef int fd = -1
        cdef Error failure
        with nogil:
            watch(&failure, self.owned.get(), &fd)
        if failure.status:
            fail(failure)
        return fd

    def close(self, timeout=LINGER_SECONDS):
        """Gives the messages that were sent `timeout` seconds to leave, and ends the connection."""
        cdef int64_t deadline = deadline_after(self.seconds(timeout))
        cdef int64_t end
        cdef bint is_closed = False
        while not is_closed:
            try:
                PyErr_CheckSignals()
            except BaseException:
                deadline = 0  # The connection ends all the same.
                raise
            finally:
                end = end_of_slice(deadline)
                with nogil:
                    is_closed = self.owned.get().close(end, end == deadline)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    cdef double seconds(self, timeout) except -1:
        if timeout is None:
            return self.timeout
        is_plain = type(timeout) in (float, int) and 0 <= timeout <= 1e9
        return timeout if is_plain else _checks.seconds(timeout)

    cdef await_sent(self, uint64_t end, int64_t deadline, double seconds):
        cdef int is_sent = False
        cdef Error failure
        while True:
            PyErr_CheckSignals()
            with nogil:
                wait_until_sent(&failure, self.owned.get(), end, end_of_slice(deadline), &is_sent)
            if failure.status:
                fail(failure)
            if is_sent:
                return
            if now_ns() >= deadline:
                break
        with nogil:
            failure = self.owned.get().not_sent(seconds)
        late = to_exception(failure)
        late.pending = types.SimpleNamespace(wait=self.flush)
        raise late

    cdef bint fill_incoming(self, int64_t deadline, bint in_place) except -1:
        """Returns True once `incoming` is a whole message. Until then nobody else sees it."""
        cdef int64_t size = -1
        cdef int is_whole = False
        cdef Error failure
        cdef char* room
        cdef const char* lent = NULL
        if self.incoming is None:
            with nogil:
                wait_for_message(&failure, self.owned.get(), deadline, in_place, &size, &lent)
            if lent:
                self.incoming = view_of(self, lent, size, True)
                return True
            if size >= 0:
                self.incoming = PyBytes_FromStringAndSize(NULL, size)
        if self.incoming is not None:
            room = PyBytes_AS_STRING(self.incoming)
            with nogil:
                receive_into(&failure, self.owned.get(), room, deadline, &is_whole)
        if failure.status:
            fail(failure)
        return is_whole


cdef Connection new_connection(double timeout):
    cdef Connection connection = Connection.__new__(Connection)
    connection.timeout, connection.receiving = timeout, threading.Lock()
    return connection


def accepted(Link link not None, uint32_t message_bytes, double timeout):
    """Takes over a link that an acceptor has admitted."""
    cdef Connection connection = new_connection(timeout)
    cdef Error failure
    if not adopt_link(&failure, &link.owned, message_bytes, &connection.owned):
        raise to_exception(failure)
    connection.owned.get().stops_for_signals = True
    return connection


def dialled(Link link not None, token, double seconds, double timeout):
    """Takes over a link, and says hello. Raises OSError where trying again may help."""
    cdef Connection connection = new_connection(timeout)
    cdef string secret = token or b""
    cdef Error failure
    with nogil:
        open_connection(&failure, &link.owned, secret, deadline_after(seconds), &connection.owned)
    if failure.status:
        raise to_exception(failure)
    connection.owned.get().stops_for_signals = True
    return connection


def nobody_connected(str url, double seconds):
    return to_exception(not_accepted(url.encode(), seconds))


def cannot_reach(str url, double seconds, str why):
    return to_exception(not_reached(url.encode(), seconds, why.encode(errors="replace")))
