"""Which user of this machine has the other end of a connection."""

from libc.stdint cimport int64_t, uint16_t
from libc.string cimport memcpy

from csrc.api cimport Error
from stepwire.wire._codec cimport to_exception

import ipaddress

cdef extern from "transports/binding.hpp" namespace "stepwire" nogil:
    cdef cppclass IpAddress:
        pass

    cdef cppclass TcpEnd:
        IpAddress address
        uint16_t port

cdef extern from "transports/binding.hpp" namespace "stepwire::binding" nogil:
    bint native_tcp_peer_user "stepwire::binding::tcp_peer_user" (
        Error* error, const TcpEnd& own, const TcpEnd& peer, int64_t* user
    )
    bint native_socket_peer_user "stepwire::binding::socket_peer_user" (
        Error* error, int fd, int64_t* user
    )


cdef int read_end(given, TcpEnd* end) except -1:
    host, port, *_ = given
    address = ipaddress.ip_address(host)
    cdef bytes packed = address.packed
    if address.version == 4:
        packed = bytes(10) + b"\xff\xff" + packed
    if not 0 <= port <= 65535:
        raise ValueError(f"a port must be from 0 to 65535, not {port!r}")
    memcpy(&end.address, <char*>packed, sizeof(IpAddress))
    end.port = port
    return 0


def tcp_peer_user(own, peer):
    """The id of the user who has the `peer` end of a TCP connection, for `Stream.peer_user`.

    Each end is an IP address and a port. None if the user cannot be told, as when that end is on
    another machine or has been closed.
    """
    cdef TcpEnd own_end, peer_end
    cdef int64_t user = -1
    cdef Error failure
    read_end(own, &own_end)
    read_end(peer, &peer_end)
    with nogil:
        native_tcp_peer_user(&failure, own_end, peer_end, &user)
    if failure.status:
        raise to_exception(failure)
    return None if user < 0 else user


def socket_peer_user(int fd):
    """Returns the user who has dialled an accepted TCP or Unix socket, or else None."""
    cdef int64_t user = -1
    cdef Error failure
    with nogil:
        native_socket_peer_user(&failure, fd, &user)
    if failure.status:
        raise to_exception(failure)
    return None if user < 0 else user
