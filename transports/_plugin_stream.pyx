"""The one adapter from a stream written in Python. It takes the GIL, and lets no exception out."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_SetObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.errno cimport ECONNABORTED, ECONNRESET, EINTR, EIO
from posix.uio cimport iovec
from posix.unistd cimport close

from stepwire.transports._parts cimport copy, total_bytes
from stepwire.transports._stream cimport POLLIN, POLLOUT, Stream

import errno
import logging
import os

from stepwire.transports._forks import close_in_children
from stepwire.transports._interruptions import is_interruption

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)

cdef enum:
    # Each write is a copy, since a plug-in may keep it, and what is not taken is copied again.
    WRITE_BYTES_MAX = 256 << 10

log = logging.getLogger("stepwire")


cdef int raise_again(void* owned) except -1:
    interruption = <object>owned
    Py_DECREF(interruption)
    PyErr_SetObject(type(interruption), interruption)
    return -1


cdef class PluginStream(Stream):
    """Takes `plugin` over, and closes it once."""

    cdef object plugin
    cdef str scheme
    cdef int ended  # An errno.

    def __cinit__(self):
        self.fd = -1

    def __init__(self, plugin, str scheme):
        self.plugin, self.scheme = plugin, scheme
        try:
            # Were the plug-in to close its own early, the number could become another connection's.
            self.fd = os.dup(plugin.fileno())
        except BaseException:
            self.close()
            raise
        close_in_children(self)

    def __dealloc__(self):
        if self.fd >= 0:
            close(self.fd)

    cdef Py_ssize_t read(self, const iovec* parts, int count) noexcept nogil:
        return -self.ended if self.ended else self.read_in_python(parts, count)

    cdef Py_ssize_t write(self, const iovec* parts, int count) noexcept nogil:
        return -self.ended if self.ended else self.write_in_python(parts, count)

    cdef int prepare_sleep(self, bint writing) noexcept nogil:
        return 0 if self.ended else self.events_in_python(writing)

    cdef Py_ssize_t read_in_python(self, const iovec* parts, int count) noexcept with gil:
        cdef Py_ssize_t room = total_bytes(parts, count)
        try:
            data = self.plugin.read(room)
            if data is None:
                return 0
            if not isinstance(data, bytes):
                raise TypeError(f"read() must return bytes or None, not {type(data).__name__}")
            if len(<bytes>data) > room:
                raise ValueError(f"read({room}) returned {len(<bytes>data)} bytes")
        except BaseException as failure:
            return self.fail(failure)
        if not len(<bytes>data):
            self.ended = ECONNRESET
            return -self.ended
        copy(parts, PyBytes_AS_STRING(data), len(<bytes>data), False)
        return len(<bytes>data)

    cdef Py_ssize_t write_in_python(self, const iovec* parts, int count) noexcept with gil:
        cdef Py_ssize_t size = min(total_bytes(parts, count), <size_t>WRITE_BYTES_MAX)
        try:
            data = PyBytes_FromStringAndSize(NULL, size)
            copy(parts, PyBytes_AS_STRING(data), size, True)
            taken = self.plugin.write(data)
            if type(taken) is not int or not 0 <= taken <= size:
                raise ValueError(f"write() must return a count from 0 to {size}, not {taken!r}")
            return taken
        except BaseException as failure:
            return self.fail(failure)

    cdef int events_in_python(self, bint writing) noexcept with gil:
        try:
            events = self.plugin.events(writing)
            if type(events) is not int or events & ~(POLLIN | POLLOUT):
                raise ValueError(f"events() must return POLLIN, POLLOUT, both or 0, not {events!r}")
            return events
        except BaseException as failure:
            self.fail(failure)
            return 0

    cdef Py_ssize_t fail(self, failure) noexcept:
        """Ends the stream, since nobody knows how many bytes the failed call had moved."""
        self.ended = EIO
        if is_interruption(failure):
            # It is for our caller, who cannot be reached from here, so it is raised when the main
            # thread next runs Python.
            self.ended = EINTR
            Py_INCREF(failure)
            Py_AddPendingCall(raise_again, <void*>failure)
        elif isinstance(failure, OSError):
            self.ended = failure.errno if failure.errno in errno.errorcode else ECONNRESET
        else:
            log.error("the %s:// plug-in lost a connection", self.scheme, exc_info=failure)
        return -self.ended

    def close(self):
        self.let_go("close")

    def abandon(self):
        self.let_go("abandon")

    cdef void let_go(self, str method) noexcept:
        plugin, self.plugin = self.plugin, None
        if plugin is None:
            return
        if self.fd >= 0:
            close(self.fd)
        self.fd, self.ended = -1, ECONNABORTED
        try:
            getattr(plugin, method)()
        except BaseException as failure:
            self.fail(failure)
