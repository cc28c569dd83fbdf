"""The library's endpoints, listeners and links, as Python objects that own them."""

from libc.stdint cimport int64_t, uint16_t, uint64_t
from libcpp.memory cimport unique_ptr
from libcpp.string cimport string
from posix.uio cimport iovec

cimport stepwire.transports.native as native
from csrc.api cimport Error, decoded, set_logger
from csrc.system cimport deadline_after
from stepwire.wire._codec cimport to_exception
from stepwire.wire.native cimport Frame

import logging
import os
import threading

cdef extern from "transports/binding.hpp" namespace "stepwire::binding" nogil:
    bint find_endpoint(Error* error, const string& url, unique_ptr[native.Endpoint]* found)
    bint listen(
        Error* error, const native.Endpoint& endpoint, const string& advertise, bint catch_sigbus,
        unique_ptr[native.StreamListener]* made,
    )
    bint dial(
        Error* error, const native.Endpoint& endpoint, int64_t deadline, int segment,
        native.OwnedLink* made,
    )
    bint accept_stream(Error* error, native.StreamListener* listener, native.OwnedLink* made)
    bint adopt_socket(Error* error, int fd, native.OwnedLink* made)

# A link that closes gives its last bytes this long to arrive, which covers a few lost packets.
LINGER_SECONDS = 1.0

log = logging.getLogger("stepwire")
# Without a handler, Python would print the library's warnings in programs that never asked.
log.addHandler(logging.NullHandler())


cdef void forward_to_log(void* context, int level, const char* message) noexcept with gil:
    log.log(level, "%s", message.decode("utf-8", "replace"))


set_logger(forward_to_log, NULL)


cdef Py_ssize_t bytes_moved(Py_ssize_t result) except -1:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


cdef class Link:
    """Frames over one connection, for one thread at a time. If it `lingers`, close() may wait."""

    @staticmethod
    def over_socket(connected, uint64_t channel=0):
        """Takes a connected socket over, as if its peer had named `channel` in a hello."""
        cdef Link link = Link()
        cdef Error failure
        if not adopt_socket(&failure, connected.detach(), &link.owned):
            raise to_exception(failure)
        link.owned.get().channel = channel
        return link

    @property
    def channel(self):
        """A server of tables has here the channel that the client named in its hello."""
        return self.owned.get().channel

    def send(self, uint16_t op, bytes body not None, *, uint64_t table=0, uint64_t tag=0):
        """Sends a request whose reply is of no interest."""
        self.owned.get().post_copy(Frame(len(body), op, 0, 0, table, tag), body)
        self.owned.get().flush()

    def explain(self):
        """Says why the link has failed."""
        return decoded(self.owned.get().stream.explain(self.owned.get().failure))

    def close(self):
        """Ends the connection for both sides, once its last bytes have had time to arrive."""
        if self.closed or self.origin.is_inherited() or not self.owned:
            return
        self.closed = True
        cdef int64_t deadline = deadline_after(LINGER_SECONDS)
        with nogil:
            self.owned.get().linger(deadline)
            self.owned.get().stream.close()

    def close_without_waiting(self):
        """Closes the link for a server's loop, which may wait for no peer."""
        if self.closed or self.owned.get().stream.has_delivered():
            return self.close()
        try:
            threading.Thread(target=self.close, name="stepwire-linger", daemon=False).start()
        except RuntimeError:  # An interpreter that is exiting starts no more threads.
            self.close()

    # The rest passes over the framing, for the suite's peers that make their frames by hand.

    @property
    def fd(self):
        return self.owned.get().stream.fd()

    def read(self, size_t size):
        """Returns up to `size` of the bytes that have come. Raises OSError after the end."""
        cdef bytearray data = bytearray(size)
        cdef iovec buffer = iovec(<char*>data, size)
        return bytes(data[:bytes_moved(self.owned.get().stream.read(&buffer, 1))])

    def write(self, bytes data not None):
        """Returns how many of the bytes were taken. Raises OSError after the end."""
        cdef iovec buffer = iovec(<char*>data, len(data))
        return bytes_moved(self.owned.get().stream.write(&buffer, 1))

    def events(self, bint writing):
        """Returns the poll events to sleep on, or 0 for no sleep. Call woke() afterwards."""
        return self.owned.get().stream.prepare_sleep(writing)

    def woke(self):
        self.owned.get().stream.wake(True)


cdef class Listener:
    """An address that is listened on. Close it only after any acceptor that has it has stopped."""

    @property
    def url(self):
        """What a peer would dial, with the real port."""
        return decoded(self.owned.get().url)

    @property
    def private(self):
        """Whether only this machine can connect."""
        return self.owned.get().is_private

    def fileno(self):
        return self.owned.get().fd()

    def accept(self):
        """Returns the next connection, before any hello, or None. The call never blocks."""
        cdef Link link = Link()
        cdef Error failure
        if not accept_stream(&failure, self.owned.get(), &link.owned):
            raise to_exception(failure)
        return link if link.owned else None

    def close(self):
        self.owned.reset()


cdef class BuiltInEndpoint:
    """A URL of shm://, tcp:// or rdma:// that the library has checked."""

    cdef unique_ptr[native.Endpoint] owned
    cdef bint lingers

    def __init__(self, str url not None):
        cdef Error failure
        if not find_endpoint(&failure, url.encode(errors="surrogateescape"), &self.owned):
            raise to_exception(failure)
        self.lingers = url.lower().startswith("rdma")

    def listen(self, advertise, bint catch_sigbus=True):
        cdef Listener listener = Listener()
        cdef string host = (advertise or "").encode()
        cdef Error failure
        with nogil:
            listen(&failure, self.owned.get()[0], host, catch_sigbus, &listener.owned)
        if failure.status:
            raise to_exception(failure)
        return listener

    def dial(self, double seconds, int segment=-1):
        """Makes one attempt, and raises OSError where another may succeed."""
        cdef Link link = Link()
        cdef Error failure
        with nogil:
            dial(&failure, self.owned.get()[0], deadline_after(seconds), segment, &link.owned)
        if failure.status:
            raise to_exception(failure)
        link.lingers = self.lingers
        return link


def cannot_listen(str url, cause, str if_busy):
    """Returns the error for an address that cannot be had, from the OSError that said so."""
    cdef Error failure
    failure.cause, failure.message = cause.errno or 0, str(cause).encode(errors="replace")
    return to_exception(
        native.cannot_listen(url.encode(errors="replace"), failure, if_busy.encode())
    )
