"""Makes links and listeners of a plug-in's objects. Calls take the GIL, and never raise."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_SetObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.errno cimport ECONNABORTED, ECONNRESET, EINTR, EIO
from libc.stdint cimport UINT32_MAX, int64_t
from libcpp.memory cimport unique_ptr
from posix.uio cimport iovec

from csrc.api cimport Error
from stepwire.transports._links cimport Link, Listener
from stepwire.transports.native cimport POLLIN, POLLOUT, OwnedLink, StreamListener
from stepwire.wire._codec cimport to_exception
from stepwire.wire._codes cimport Code

import errno
import logging
import operator
import time

from stepwire.transports._forks import close_in_children
from stepwire.transports.plugins._interruptions import is_interruption

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)

cdef extern from "transports/plugins/adapter.hpp" namespace "stepwire" nogil:
    size_t total_bytes(const iovec* buffers, size_t count)
    void gather_bytes(const iovec* buffers, size_t size, char* flat)
    void scatter_bytes(const char* flat, size_t size, const iovec* buffers)

    cdef struct PluginCalls:
        Py_ssize_t (*read)(void* stream, const iovec* buffers, int count) noexcept nogil
        Py_ssize_t (*write)(void* stream, const iovec* buffers, int count) noexcept nogil
        int (*events)(void* stream, int writing) noexcept nogil
        int64_t (*peer_user)(void* stream) noexcept nogil
        void (*close)(void* adapted) noexcept nogil
        void* (*accept)(void* listener, int* fd, Error* failure) noexcept nogil
        void (*release)(void* adapted) noexcept nogil

    bint adapt_stream(Error* error, const PluginCalls* calls, void* stream, int fd, OwnedLink* made)
    bint adapt_listener(
        Error* error, const PluginCalls* calls, void* listener, int fd,
        unique_ptr[StreamListener]* made,
    )

cdef enum:
    # Each write is a copy, since a plug-in may keep it, and what is not taken is copied again.
    WRITE_BYTES_MAX = 256 << 10

# A listener whose accept() keeps failing stays readable, and would fill the log.
_PAUSE_SECONDS = 0.1

log = logging.getLogger("stepwire")


cdef int raise_again(void* owned) except -1:
    interruption = <object>owned
    Py_DECREF(interruption)
    PyErr_SetObject(type(interruption), interruption)
    return -1


cdef class Adapted:
    """Takes a plug-in's stream or listener over, and closes or abandons it once."""

    cdef object __weakref__
    cdef object plugin
    cdef str scheme, on_failure
    cdef int fd
    cdef int ended  # The stream has ended with this errno, unless it is 0.

    def __init__(self, plugin, str scheme, str on_failure):
        self.plugin, self.scheme, self.on_failure = plugin, scheme, on_failure
        try:
            self.fd = operator.index(plugin.fileno())
        except BaseException:
            self.let_go("close")
            raise
        close_in_children(self)

    def abandon(self):
        self.let_go("abandon")

    cdef void let_go(self, str method) noexcept:
        plugin, self.plugin = self.plugin, None
        if plugin is None:
            return
        self.ended = ECONNABORTED
        try:
            getattr(plugin, method)()
        except BaseException as failure:
            self.fail(failure)

    cdef Py_ssize_t fail(self, failure) noexcept:
        """Ends a stream, since nobody knows how many bytes the failed call had moved."""
        self.ended = EIO
        if is_interruption(failure):
            # The exception is for our caller, who cannot be reached from here, so it is raised when
            # the main thread next runs Python.
            self.ended = EINTR
            Py_INCREF(failure)
            Py_AddPendingCall(raise_again, <void*>failure)
        elif isinstance(failure, OSError):
            self.ended = failure.errno if failure.errno in errno.errorcode else ECONNRESET
        else:
            log.error("the %s:// plug-in %s", self.scheme, self.on_failure, exc_info=failure)
        return -self.ended


cdef Py_ssize_t read_stream(void* adapted, const iovec* buffers, int count) noexcept with gil:
    cdef Adapted stream = <Adapted>adapted
    cdef Py_ssize_t room = total_bytes(buffers, count)
    if stream.ended:
        return -stream.ended
    try:
        data = stream.plugin.read(room)
        if data is None:
            return 0
        if not isinstance(data, bytes):
            raise TypeError(f"read() must return bytes or None, not {type(data).__name__}")
        if len(<bytes>data) > room:
            raise ValueError(f"read({room}) returned {len(<bytes>data)} bytes")
    except BaseException as failure:
        return stream.fail(failure)
    if not len(<bytes>data):
        stream.ended = ECONNRESET
        return -stream.ended
    scatter_bytes(PyBytes_AS_STRING(data), len(<bytes>data), buffers)
    return len(<bytes>data)


cdef Py_ssize_t write_stream(void* adapted, const iovec* buffers, int count) noexcept with gil:
    cdef Adapted stream = <Adapted>adapted
    cdef Py_ssize_t size = min(total_bytes(buffers, count), <size_t>WRITE_BYTES_MAX)
    if stream.ended:
        return -stream.ended
    try:
        data = PyBytes_FromStringAndSize(NULL, size)
        gather_bytes(buffers, size, PyBytes_AS_STRING(data))
        taken = stream.plugin.write(data)
        if type(taken) is not int or not 0 <= taken <= size:
            raise ValueError(f"write() must return a count from 0 to {size}, not {taken!r}")
        return taken
    except BaseException as failure:
        return stream.fail(failure)


cdef int events_of_stream(void* adapted, int writing) noexcept with gil:
    cdef Adapted stream = <Adapted>adapted
    if stream.ended:
        return 0
    try:
        events = stream.plugin.events(bool(writing))
        if type(events) is not int or events & ~(POLLIN | POLLOUT):
            raise ValueError(f"events() must return POLLIN, POLLOUT, both or 0, not {events!r}")
        return events
    except BaseException as failure:
        stream.fail(failure)
        return 0


cdef int64_t peer_user_of_stream(void* adapted) noexcept with gil:
    cdef Adapted stream = <Adapted>adapted
    if stream.ended:
        return -1
    try:
        user = stream.plugin.peer_user()
        if user is None:
            return -1
        if type(user) is not int or not 0 <= user < UINT32_MAX:
            raise ValueError(f"peer_user() must return a user's id or None, not {user!r}")
        return user
    except BaseException as failure:
        return stream.fail(failure)


cdef void* accept_stream(void* adapted, int* fd, Error* shortage) noexcept with gil:
    cdef Adapted listener = <Adapted>adapted
    cdef Adapted stream
    try:
        plugin = listener.plugin.accept()
        if plugin is None:
            return NULL
        stream = Adapted(plugin, listener.scheme, "lost a connection")
    except OSError as cause:
        shortage.status, shortage.message = <int>Code.UNREACHABLE, ascii(cause).encode()
        return NULL
    except BaseException:  # Even SystemExit is a fault, as no signal's handler runs on this thread.
        log.exception("the %s:// plug-in failed to accept a connection", listener.scheme)
        time.sleep(_PAUSE_SECONDS)
        return NULL
    fd[0] = stream.fd
    Py_INCREF(stream)
    return <void*>stream


cdef void close_adapted(void* adapted) noexcept with gil:
    (<Adapted>adapted).let_go("close")


cdef void release_adapted(void* adapted) noexcept with gil:
    Py_DECREF(<object>adapted)


cdef PluginCalls CALLS
CALLS.read, CALLS.write, CALLS.events = read_stream, write_stream, events_of_stream
CALLS.peer_user = peer_user_of_stream
CALLS.close, CALLS.accept, CALLS.release = close_adapted, accept_stream, release_adapted


def link_over(plugin, str scheme):
    """Takes a plug-in's stream over."""
    cdef Adapted stream = Adapted(plugin, scheme, "lost a connection")
    cdef Link link = Link()
    cdef Error failure
    Py_INCREF(stream)
    if not adapt_stream(&failure, &CALLS, <void*>stream, stream.fd, &link.owned):
        raise to_exception(failure)
    link.lingers = True
    return link


def listener_over(plugin, str scheme):
    """Takes a plug-in's listener over."""
    cdef Adapted adapted = Adapted(plugin, scheme, "failed to close a listener")
    cdef Listener listener = Listener()
    cdef Error failure
    Py_INCREF(adapted)
    if not adapt_listener(&failure, &CALLS, <void*>adapted, adapted.fd, &listener.owned):
        raise to_exception(failure)
    try:
        listener.owned.get().url = plugin.url.encode()
        listener.owned.get().is_private = plugin.private is True
    except BaseException:
        listener.close()
        raise
    return listener
