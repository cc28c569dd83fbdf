"""The library's hello and acceptor, for our server and client and for listen()."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libcpp.memory cimport unique_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

cimport stepwire.transports.native as native
from csrc.api cimport Error, decoded
from csrc.system cimport deadline_after
from stepwire.transports._links cimport Link, Listener
from stepwire.wire._codec cimport to_exception

import logging
import os

from stepwire.wire._messages import Welcome

cdef extern from "transports/binding.hpp" namespace "stepwire" nogil:
    const char* kNoAnswerToHello

    cdef cppclass NativeWelcome "stepwire::Welcome":
        uint8_t server[16]
        uint32_t chunk_bytes, frame_bytes

    cdef cppclass AcceptorOptions:
        string token, read_token
        bint insecure
        NativeWelcome welcome
        double hello_seconds
        size_t hellos, connections

    cdef cppclass NativeAcceptor "stepwire::Acceptor":
        int fd() noexcept

cdef extern from "transports/binding.hpp" namespace "stepwire::binding" nogil:
    bint find_native_token "stepwire::binding::find_token" (
        Error* error, const string* given, string* found
    )
    bint check_is_guarded(
        Error* error, const native.StreamListener& listener, const string& token, bint insecure
    )
    bint say_native_hello "stepwire::binding::say_hello" (
        Error* error, native.Link* link, const string& token, uint64_t channel, int64_t deadline,
        NativeWelcome* welcome,
    )
    bint options_for_messages(
        Error* error, const string& token, bint insecure, uint64_t message_bytes,
        AcceptorOptions* options,
    )
    bint make_acceptor(
        Error* error, const vector[native.StreamListener*]& listeners,
        const AcceptorOptions& options, unique_ptr[NativeAcceptor]* made,
    )
    bint accept(
        Error* error, NativeAcceptor* acceptor, size_t open_connections, native.OwnedLink* admitted
    )

NO_ANSWER_TO_HELLO = kNoAnswerToHello.decode()

log = logging.getLogger("stepwire")


def find_token(token):
    """Returns the token given, or else the one in the environment, or None."""
    cdef string encoded, found
    cdef const string* given = NULL
    cdef Error failure
    if token is not None:
        if not isinstance(token, str):
            raise TypeError(f"token must be a string, not {type(token).__name__}")
        encoded, given = os.fsencode(token), &encoded
    if not find_native_token(&failure, given, &found):
        raise to_exception(failure)
    return <bytes>found or None


def require_token(Listener listener not None, token, bint insecure):
    """Raises if other machines could reach the listener, and nothing would keep strangers out."""
    cdef string secret = token or b""
    cdef Error failure
    if not check_is_guarded(&failure, listener.owned.get()[0], secret, insecure):
        raise to_exception(failure)


def say_hello(Link link not None, token, uint64_t channel, double seconds):
    """Says a client's side of the hello. Raises OSError where trying again may help."""
    cdef string secret = token or b""
    cdef NativeWelcome welcome
    cdef Error failure
    with nogil:
        say_native_hello(
            &failure, link.owned.get(), secret, channel, deadline_after(seconds), &welcome
        )
    if failure.status:
        raise to_exception(failure)
    server = welcome.server[:sizeof(welcome.server)]
    return Welcome(server.hex(), welcome.chunk_bytes, welcome.frame_bytes)


cdef class Acceptor:
    """Accepts connections and answers their hellos. One thread uses it, and it never blocks."""

    cdef unique_ptr[NativeAcceptor] owned
    cdef list listeners

    @staticmethod
    def for_tables(listeners, token, welcome, limits, read_token=None, bint insecure=False):
        cdef AcceptorOptions options
        options.read_token = read_token or b""
        options.token, options.insecure = token or b"", insecure
        options.welcome.server = bytes.fromhex(welcome.server)
        options.welcome.chunk_bytes = welcome.chunk_bytes
        options.welcome.frame_bytes = welcome.frame_bytes
        options.hello_seconds, options.hellos = limits.hello_seconds, limits.hellos
        options.connections = limits.connections
        return new_acceptor(list(listeners), options)

    @staticmethod
    def for_messages(listener, token, bint insecure, uint64_t message_bytes, size_t connections):
        cdef AcceptorOptions options
        cdef string secret = token or b""
        cdef Error failure
        if not options_for_messages(&failure, secret, insecure, message_bytes, &options):
            raise to_exception(failure)
        options.connections = connections
        return new_acceptor([listener], options)

    def fileno(self):
        """Returns a descriptor that is readable when accept() has something to do."""
        return self.owned.get().fd()

    def accept(self, size_t open_connections):
        """Returns the next link that is admitted, or None. The caller says how many it has."""
        cdef Link link = Link()
        cdef Error failure
        with nogil:
            accept(&failure, self.owned.get(), open_connections, &link.owned)
        if failure.status:
            log.warning("cannot accept a connection: %s", decoded(failure.message))
        return link if link.owned else None

    def close(self):
        """Drops the connections that are still in their hello."""
        self.owned.reset()

    def __dealloc__(self):
        # A forked child may have a copy that another thread was changing, so only close() frees it.
        self.owned.release()


cdef Acceptor new_acceptor(list listeners, const AcceptorOptions& options):
    cdef Acceptor acceptor = Acceptor()
    cdef vector[native.StreamListener*] borrowed
    cdef Listener listener
    cdef Error failure
    for listener in listeners:
        borrowed.push_back(listener.owned.get())
    if not make_acceptor(&failure, borrowed, options, &acceptor.owned):
        raise to_exception(failure)
    acceptor.listeners = listeners
    return acceptor
