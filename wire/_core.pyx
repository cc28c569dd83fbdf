"""The only code that reads or writes the bytes of a commit header, a frame or a directory.

The module is compiled into libstepwire, and is never imported. So nothing here may touch a Python
object: the linker drops the module's own set-up, and fails if any use of Python is left.
"""

from libc.math cimport isfinite
from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.stdio cimport snprintf
from libc.string cimport memcpy

from stepwire.wire.native cimport (
    ABORT, CHUNKS_LIMIT, HEADER_BYTES, DIM_LIMIT, FRAME_BYTES, HAS_PLACES, KEY_BYTES, SUBMIT,
    WORLD_LIMIT, Directory, ErrorText, Frame, Section, WireHeader, directory_bytes, grads_of,
    keys_of, payload_bytes,
)

cdef extern from "stepwire/stepwire.h":
    enum:
        STEPWIRE_OK
        STEPWIRE_TRUNCATED
        STEPWIRE_BAD_HEADER
        STEPWIRE_BAD_SIZE
        STEPWIRE_BAD_ARGUMENT


cdef const char* broken_rule(const WireHeader* header) noexcept nogil:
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


cdef int refuse(
    int status, ErrorText* error, const char* form, size_t a=0, size_t b=0, size_t c=0, size_t d=0
) noexcept nogil:
    if error:
        snprintf(error.message, sizeof(error.message), form, a, b, c, d)
    return status


cdef int check_fields(const WireHeader* header, ErrorText* error) noexcept nogil:
    cdef const char* rule = broken_rule(header)
    if rule and error:
        snprintf(
            error.message, sizeof(error.message),
            "%s, but the header is {'session': %zu, 'step': %lld, 'rank': %u, 'world': %u, "
            "'dim': %u, 'rows': %u, 'chunk': %u, 'chunks': %u, 'kind': %u, 'learning_rate': %g, "
            "'divisor': %u, 'version': %u}",
            rule, <size_t>header.session, <long long>header.step, header.rank, header.world,
            header.dim, header.rows, header.chunk, header.chunks, header.kind,
            <double>header.learning_rate, header.divisor, header.version,
        )
    return STEPWIRE_BAD_HEADER if rule else STEPWIRE_OK


cdef int check_rows(const WireHeader* header, ErrorText* error) noexcept nogil:
    if header.rows and header.kind != SUBMIT:
        return refuse(
            STEPWIRE_BAD_SIZE, error,
            "only a submit carries rows, but this payload of kind %zu has %zu",
            header.kind, header.rows,
        )
    return STEPWIRE_OK


# The library alone uses the next functions, which codec.hpp declares.

cdef public int stepwire_decode_header(
    const char* data, size_t size, WireHeader* header, ErrorText* error
) noexcept nogil:
    if size < <size_t>HEADER_BYTES:
        return refuse(
            STEPWIRE_TRUNCATED, error, "the payload has %zu bytes, and its header alone takes %zu",
            size, HEADER_BYTES,
        )
    memcpy(header, data, HEADER_BYTES)
    return check_fields(header, error)


cdef public int stepwire_decode_payload(
    const char* data, size_t size, WireHeader* header, ErrorText* error
) noexcept nogil:
    cdef int status = stepwire_decode_header(data, size, header, error) or check_rows(header, error)
    if status or size == payload_bytes(header.rows, header.dim):
        return status
    return refuse(
        STEPWIRE_BAD_SIZE, error,
        "%zu rows of dim %zu make a payload of %zu bytes, but this one has %zu",
        header.rows, header.dim, payload_bytes(header.rows, header.dim), size,
    )


cdef public void stepwire_encode_header(const WireHeader* header, char* out) noexcept nogil:
    memcpy(out, header, HEADER_BYTES)


cdef public int stepwire_decode_directory(
    const char* data, size_t size, Directory* directory, ErrorText* error
) noexcept nogil:
    cdef uint64_t n, count = 0, rows = 0
    if size >= sizeof(count):
        memcpy(&count, data, sizeof(count))
    cdef bint has_places = count & HAS_PLACES != 0
    count &= ~HAS_PLACES
    if count > size or directory_bytes(count) > size:
        return refuse(
            STEPWIRE_TRUNCATED, error, "a directory of %zu sections does not fit %zu bytes", count,
            size,
        )
    cdef const Section* sections = <const Section*>(data + sizeof(count))
    for n in range(count):
        rows += sections[n].rows
        if not isfinite(sections[n].learning_rate) or sections[n].learning_rate < 0:
            return refuse(
                STEPWIRE_BAD_HEADER, error,
                "the learning_rate of section %zu must be finite and not negative", n,
            )
    size -= directory_bytes(count)
    if rows * KEY_BYTES > size:
        return refuse(
            STEPWIRE_BAD_SIZE, error, "a directory lists %zu keys, but only %zu bytes follow it",
            rows, size,
        )
    size -= rows * KEY_BYTES
    directory[0] = Directory(sections, count, rows, <uint64_t*>(sections + count), size, NULL)
    if has_places:
        if size != (count + 1) * sizeof(uint64_t):
            return refuse(
                STEPWIRE_BAD_SIZE, error, "%zu bytes are not the places of %zu sections", size,
                count,
            )
        directory.places, directory.bytes_after_keys = directory.keys + rows, 0
    return STEPWIRE_OK


cdef public void stepwire_encode_directory(
    const Section* sections, size_t count, bint has_places, char* out
) noexcept nogil:
    cdef uint64_t word = count | (HAS_PLACES if has_places else 0)
    memcpy(out, &word, sizeof(word))
    if count:
        memcpy(out + sizeof(word), sections, count * sizeof(Section))


cdef public void stepwire_decode_frame(const char* data, Frame* frame) noexcept nogil:
    memcpy(frame, data, FRAME_BYTES)


cdef public void stepwire_encode_frame(const Frame* frame, char* out) noexcept nogil:
    memcpy(out, frame, FRAME_BYTES)


# The rest are public, and stepwire.h declares and describes them.

cdef public int stepwire_pack(
    const WireHeader* header, const uint64_t* keys, const float* grads, void* out, size_t capacity,
    size_t* size, ErrorText* error,
) noexcept nogil:
    if not header or not size:
        return refuse(STEPWIRE_BAD_ARGUMENT, error, "header and size must not be NULL")
    cdef int status = check_fields(header, error) or check_rows(header, error)
    if status:
        return status
    size[0] = payload_bytes(header.rows, header.dim)
    if not out:
        return STEPWIRE_OK
    if capacity < size[0]:
        return refuse(
            STEPWIRE_BAD_SIZE, error, "the payload takes %zu bytes, but there is room for %zu",
            size[0], capacity,
        )
    if header.rows and (not keys or not grads):
        return refuse(STEPWIRE_BAD_ARGUMENT, error, "keys and grads must not be NULL")
    cdef size_t key_bytes = <size_t>header.rows * KEY_BYTES
    cdef char* body = <char*>out + HEADER_BYTES
    stepwire_encode_header(header, <char*>out)
    if header.rows:
        memcpy(body, keys, key_bytes)
        memcpy(body + key_bytes, grads, size[0] - HEADER_BYTES - key_bytes)
    return STEPWIRE_OK


cdef public int stepwire_check(const void* payload, size_t size, ErrorText* error) noexcept nogil:
    cdef WireHeader header
    return stepwire_unpack(payload, size, &header, NULL, NULL, error)


cdef public int stepwire_unpack(
    const void* payload, size_t size, WireHeader* header, const uint64_t** keys,
    const float** grads,
    ErrorText* error,
) noexcept nogil:
    if not header or (size and not payload):
        return refuse(STEPWIRE_BAD_ARGUMENT, error, "payload and header must not be NULL")
    cdef int status = stepwire_decode_payload(<const char*>payload, size, header, error)
    if status:
        return status
    if (keys or grads) and <uintptr_t>payload % KEY_BYTES:
        return refuse(
            STEPWIRE_BAD_ARGUMENT, error,
            "a payload's keys and gradients are read where they lie, so it must start on a "
            "boundary of 8 bytes; copy it to one",
        )
    if keys:
        keys[0] = keys_of(<const char*>payload)
    if grads:
        grads[0] = grads_of(<const char*>payload, header.rows)
    return STEPWIRE_OK
