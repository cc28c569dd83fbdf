"""What the library knows of this machine's RDMA devices, and what its connections take."""

from libc.stdint cimport uint32_t
from libcpp.string cimport string
from libcpp.vector cimport vector

from csrc.api cimport Error, decoded
from stepwire.wire._codec cimport to_exception

from stepwire._machine._hardware import Port, UnusableDevice

cdef extern from "transports/shm/endpoint.hpp" nogil:
    const uint32_t kShmRingBytes "stepwire::ShmEndpoint::kRingBytesDefault"

cdef extern from "transports/shm/stream.hpp" nogil:
    size_t segment_bytes "stepwire::ShmStream::segment_bytes" (size_t ring_bytes)

cdef extern from "transports/rdma/endpoint.hpp" namespace "stepwire" nogil:
    """
    static bool survey(stepwire::Error* error, stepwire::Hardware* found) {
      return stepwire::attempt(error, [&] { *found = stepwire::survey_hardware(); });
    }
    """
    const uint32_t kRdmaRingBytes "stepwire::RdmaOptions::kRingBytesDefault"

    cdef cppclass Gid:
        bint crosses_routers()

    cdef cppclass NativePort "stepwire::Port":
        bint active
        vector[Gid] gids
        string describe() except +

    cdef cppclass NativeUnusable "stepwire::UnusableDevice":
        int cause
        string describe() except +
        const char* remedy()

    cdef cppclass Hardware:
        vector[NativePort] ports
        vector[NativeUnusable] unusable

    string why_no_verbs() except +
    bint survey "survey" (Error* error, Hardware* found)

SHM_CONNECTION_BYTES = segment_bytes(kShmRingBytes)
RDMA_CONNECTION_BYTES = 2 * kRdmaRingBytes


def why_no_rdma():
    """Why libibverbs cannot be used, or an empty string."""
    return decoded(why_no_verbs())


def survey_rdma():
    """The ports, and the devices that are passed over. Raises OSError if they cannot be listed."""
    cdef Hardware found
    cdef NativePort* port
    cdef NativeUnusable* device
    cdef Error failure
    cdef size_t i, j
    with nogil:
        survey(&failure, &found)
    if failure.status:
        raise to_exception(failure)
    ports, unusable = [], []
    for i in range(found.ports.size()):
        port = &found.ports[i]
        routable = [port.gids[j].crosses_routers() for j in range(port.gids.size())]
        ports.append(Port(decoded(port.describe()), port.active, bool(routable), any(routable)))
    for i in range(found.unusable.size()):
        device = &found.unusable[i]
        unusable.append(
            UnusableDevice(decoded(device.describe()), device.cause != 0, device.remedy().decode())
        )
    return ports, unusable
