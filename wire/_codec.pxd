from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

from stepwire.wire._codes cimport Code

cdef enum:
    COMMIT_BYTES = 56
    FRAME_BYTES = 32
    ANSWER_BYTES = 8
    KEY_BYTES = 8
    SUBMIT = 0
    QUERY = 1
    CLOSE = 2
    ABORT = 3

# Both lie in memory exactly as on the wire; _codec.pyx has the compiler check that.
ctypedef struct Commit:
    uint64_t session
    int64_t step
    uint32_t rank, world, dim, rows, chunk, chunks, kind
    float learning_rate
    uint32_t divisor, version

ctypedef struct Frame:
    uint32_t length
    uint16_t op, status
    uint64_t request, table, ticket


cdef Code decode_header(const char* data, size_t size, Commit* header) noexcept nogil
cdef Code decode_payload(const char* data, size_t size, Commit* header) noexcept nogil
cdef void encode_header(const Commit* header, char* out) noexcept nogil
cdef void decode_frame(const char* data, Frame* frame) noexcept nogil
cdef void encode_frame(const Frame* frame, char* out) noexcept nogil
cdef void encode_answer(int64_t committed, char* out) noexcept nogil
cdef str explain_payload(const char* data, size_t size)
cdef object to_python(const Commit* header)


cdef inline uint64_t payload_bytes(uint64_t rows, uint64_t dim) noexcept nogil:
    return COMMIT_BYTES + rows * (KEY_BYTES + sizeof(float) * dim)


# `payload` starts on an 8-byte boundary.
cdef inline uint64_t* keys_of(const char* payload) noexcept nogil:
    return <uint64_t*>(payload + COMMIT_BYTES)


cdef inline float* grads_of(const char* payload, size_t rows) noexcept nogil:
    return <float*>(payload + COMMIT_BYTES + rows * KEY_BYTES)
