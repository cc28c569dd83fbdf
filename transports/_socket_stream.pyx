"""A stream over a connected socket."""

from libc.errno cimport EAGAIN, ECONNRESET, EINTR, errno
from libc.string cimport memset
from posix.uio cimport iovec

from stepwire.transports._stream cimport MSG_DONTWAIT, MSG_NOSIGNAL, Stream

import contextlib
import socket

from stepwire.transports._forks import close_in_children

cdef extern from "<sys/socket.h>" nogil:
    cdef struct msghdr:
        iovec* msg_iov
        size_t msg_iovlen

    Py_ssize_t recvmsg(int fd, msghdr* message, int flags)
    Py_ssize_t sendmsg(int fd, const msghdr* message, int flags)


cdef inline msghdr message_of(const iovec* parts, int count) noexcept nogil:
    cdef msghdr message
    memset(&message, 0, sizeof(message))
    message.msg_iov, message.msg_iovlen = <iovec*>parts, count
    return message


cdef inline Py_ssize_t outcome(Py_ssize_t result) noexcept nogil:
    if result >= 0:
        return result
    return 0 if errno == EAGAIN or errno == EINTR else -errno


cdef class SocketStream(Stream):
    """Takes `connected` over."""

    def __init__(self, connected):
        connected.setblocking(False)
        self.socket = connected
        self.fd = connected.fileno()
        close_in_children(self)

    cdef Py_ssize_t read(self, const iovec* parts, int count) noexcept nogil:
        cdef msghdr message = message_of(parts, count)
        cdef Py_ssize_t result = recvmsg(self.fd, &message, MSG_DONTWAIT)
        return outcome(result) if result else -ECONNRESET

    cdef Py_ssize_t write(self, const iovec* parts, int count) noexcept nogil:
        cdef msghdr message = message_of(parts, count)
        return outcome(sendmsg(self.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL))

    def close(self):
        # A child that has yet to exec holds a copy of the socket, which would keep it open.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.abandon()

    def abandon(self):
        self.fd = -1
        self.socket.close()
