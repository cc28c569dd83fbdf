"""The only code that reads or writes the bytes of a commit header or a frame header."""

from libc.math cimport isfinite
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from stepwire.wire._codes cimport Code

import operator

import numpy as np

from stepwire.wire._arrays import as_floats, as_keys
from stepwire.wire._errors import error
from stepwire.wire._header import Header, Kind

cdef extern from *:
    """
    #include <bit>
    static_assert(std::endian::native == std::endian::little);
    #define STEPWIRE_CHECK_SIZE(value, bytes) static_assert(sizeof(value) == (bytes))
    """
    void check_size "STEPWIRE_CHECK_SIZE" (...) noexcept nogil

cdef enum:
    WORLD_LIMIT = 65536
    DIM_LIMIT = 65536
    CHUNKS_LIMIT = 1048576

WORLD_MAX = WORLD_LIMIT
DIM_MAX = DIM_LIMIT
CHUNKS_MAX = CHUNKS_LIMIT


cdef const char* broken_rule(const Commit* header) noexcept nogil:
    if header.version != 1:
        return "version must be 1"
    if header.session == 0:
        return "session must not be 0"
    if header.step < 0:
        return "step must not be negative"
    if not 1 <= header.world <= <uint32_t>WORLD_LIMIT:
        return "world must be from 1 to 65,536"
    if header.rank >= header.world:
        return "rank must be less than world"
    if not 1 <= header.dim <= <uint32_t>DIM_LIMIT:
        return "dim must be from 1 to 65,536"
    if not 1 <= header.chunks <= <uint32_t>CHUNKS_LIMIT:
        return "chunks must be from 1 to 1,048,576"
    if header.chunk >= header.chunks:
        return "chunk must be less than chunks"
    if header.kind > <uint32_t>ABORT:
        return "kind must be 0 (submit), 1 (query), 2 (close) or 3 (abort)"
    if not isfinite(header.learning_rate) or header.learning_rate < 0:
        return "learning_rate must be finite and not negative"
    if header.divisor != 1 and header.divisor != header.world:
        return "divisor must be 1 or world"
    return NULL


cdef Code decode_header(const char* data, size_t size, Commit* header) noexcept nogil:
    check_size(header[0], COMMIT_BYTES)
    if size < COMMIT_BYTES:
        return Code.TRUNCATED
    memcpy(header, data, COMMIT_BYTES)
    return Code.BAD_HEADER if broken_rule(header) else Code.OK


cdef Code decode_payload(const char* data, size_t size, Commit* header) noexcept nogil:
    cdef Code code = decode_header(data, size, header)
    if code != Code.OK:
        return code
    if size != payload_bytes(header.rows, header.dim) or (header.rows and header.kind != SUBMIT):
        return Code.BAD_SIZE
    return Code.OK


cdef void encode_header(const Commit* header, char* out) noexcept nogil:
    memcpy(out, header, COMMIT_BYTES)


cdef void decode_frame(const char* data, Frame* frame) noexcept nogil:
    check_size(frame[0], FRAME_BYTES)
    memcpy(frame, data, FRAME_BYTES)


cdef void encode_frame(const Frame* frame, char* out) noexcept nogil:
    memcpy(out, frame, FRAME_BYTES)


cdef void encode_answer(int64_t committed, char* out) noexcept nogil:
    memcpy(out, &committed, ANSWER_BYTES)


cdef str explain_payload(const char* data, size_t size):
    """Why decode_payload() refuses these bytes."""
    cdef Commit header
    cdef Code code = decode_header(data, size, &header)
    if code == Code.TRUNCATED:
        return f"the payload has {size} bytes, and its header alone takes {<int>COMMIT_BYTES}"
    if code == Code.BAD_HEADER:
        return f"{broken_rule(&header).decode()}, but the header is {header}"
    if header.rows and header.kind != SUBMIT:
        return f"only a submit carries rows, but this {Kind(header.kind).name.lower()} has some"
    return (
        f"{header.rows} rows of dim {header.dim} make a payload of "
        f"{payload_bytes(header.rows, header.dim)} bytes, but this one has {size}"
    )


cdef object to_python(const Commit* header):
    cdef dict fields = header[0]
    fields["kind"] = Kind(header.kind)
    return Header(**fields)


cdef Commit from_python(object header) except *:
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
    cdef Commit checked = from_python(header)
    cdef char encoded[COMMIT_BYTES]
    encode_header(&checked, encoded)
    if broken_rule(&checked):
        raise error(Code.BAD_HEADER, explain_payload(encoded, COMMIT_BYTES))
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
    encode_header(&checked, encoded)
    cdef bytes payload = b"".join((encoded[:COMMIT_BYTES], keys.ravel(), grads.ravel()))
    if decode_payload(payload, len(payload), &checked) != Code.OK:
        raise error(Code.BAD_SIZE, explain_payload(payload, len(payload)))
    return payload


def unpack(payload):
    """The header, the uint64 keys and the float32 gradients. The arrays are views of `payload`."""
    cdef const unsigned char[::1] view = as_bytes(payload)
    cdef const char* data = <const char*>&view[0]
    cdef Commit header
    cdef Code code = decode_payload(data, view.shape[0], &header)
    if code != Code.OK:
        raise error(code, explain_payload(data, view.shape[0]))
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
    if len(body) != ANSWER_BYTES:
        raise error(Code.BAD_FRAME, f"the server's answer has {len(body)} bytes, not 8")
    cdef int64_t committed
    memcpy(&committed, <const char*>body, ANSWER_BYTES)
    return committed
