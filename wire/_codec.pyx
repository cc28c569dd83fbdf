"""The library's codec and errors, as Python sees them."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from csrc.api cimport Error, decoded
from stepwire.wire._codes cimport Code
from stepwire.wire.native cimport (
    CHUNKS_LIMIT, DIM_LIMIT, WORLD_LIMIT, WireHeader, ErrorText, decode_payload, grads_of, keys_of,
    pack_payload,
)

import operator

import numpy as np

from stepwire.wire._arrays import as_floats, as_keys
from stepwire.wire._errors import error
from stepwire.wire._header import Header, Kind

WORLD_MAX = WORLD_LIMIT
DIM_MAX = DIM_LIMIT
CHUNKS_MAX = CHUNKS_LIMIT


cdef object to_exception(const Error& failure):
    message = decoded(failure.message)
    if failure.cause:
        return OSError(failure.cause, message)
    if failure.status == <int>Code.BAD_ARGUMENT:
        return ValueError(message)
    return error(failure.status, message)


cdef int check(int status, ErrorText* text) except -1:
    if status:
        raise error(status, text.message.decode())
    return 0


cdef const char* start_of(view) noexcept:
    """The first byte of a memoryview that as_bytes() has made."""
    return <const char*>PyMemoryView_GET_BUFFER(view).buf


cdef object to_python(const WireHeader* header):
    cdef dict fields = header[0]
    fields["kind"] = Kind(header.kind)
    return Header(**fields)


cdef WireHeader from_python(object header) except *:
    if not isinstance(header, Header):
        raise TypeError(f"header must be a stepwire.wire.Header, not {type(header).__name__}")
    cdef dict fields = {name: getattr(header, name) for name in Header.__slots__}
    for name, value in fields.items():
        if name != "learning_rate":
            if not hasattr(value, "__index__"):
                raise TypeError(f"the header's {name} must be an integer, not {value!r}")
            fields[name] = operator.index(value)
    try:
        return fields
    except OverflowError:
        raise error(Code.BAD_HEADER, f"a field of {header} does not fit its bytes") from None


def pack(header, keys=(), grads=()):
    """The payload for `header`, with a row of `header.dim` gradients for each key."""
    cdef WireHeader checked = from_python(header)
    cdef ErrorText text
    cdef size_t size
    check(pack_payload(&checked, NULL, NULL, NULL, 0, &size, &text), &text)
    keys, grads = as_keys(keys), as_floats(grads)
    if checked.rows == 0:
        checked.rows = keys.size
    flat = (keys.size * checked.dim,)
    if checked.rows != keys.size or grads.shape not in ((*keys.shape, checked.dim), flat):
        raise error(
            Code.BAD_SIZE,
            f"{checked.rows} rows of dim {checked.dim} do not match keys of shape {keys.shape} "
            f"and gradients of shape {grads.shape}",
        )
    check(pack_payload(&checked, NULL, NULL, NULL, 0, &size, &text), &text)
    payload = PyBytes_FromStringAndSize(NULL, size)
    key_view, grad_view = as_bytes(keys.ravel()), as_bytes(grads.ravel())
    cdef int status = pack_payload(
        &checked, <const uint64_t*>start_of(key_view), <const float*>start_of(grad_view),
        PyBytes_AS_STRING(payload), size, &size, &text,
    )
    check(status, &text)
    return payload


def unpack(payload):
    """The header, the uint64 keys and the float32 gradients. The arrays are views of `payload`."""
    view = as_bytes(payload)
    cdef const char* data = start_of(view)
    cdef WireHeader header
    cdef ErrorText text
    check(decode_payload(data, len(view), &header, &text), &text)
    cdef size_t rows = header.rows
    keys = np.frombuffer(view, np.uint64, rows, <char*>keys_of(data) - data)
    grads = np.frombuffer(view, np.float32, rows * header.dim, <char*>grads_of(data, rows) - data)
    return to_python(&header), keys, grads.reshape(rows, header.dim)


def as_bytes(payload):
    """Any contiguous bytes-like object, as a flat view."""
    view = memoryview(payload)
    return view.cast("B") if view.nbytes else memoryview(b"")


def read_answer(bytes body not None):
    """The committed step, from the reply to a payload."""
    cdef int64_t committed
    if <size_t>len(body) != sizeof(committed):
        raise error(Code.BAD_FRAME, f"the server's answer has {len(body)} bytes, not 8")
    memcpy(&committed, <const char*>body, sizeof(committed))
    return committed
