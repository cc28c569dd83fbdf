# Declares the codec, as the library has it, to Cython.

from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

cdef extern from "wire/codec.hpp" nogil:
    enum:
        HEADER_BYTES "stepwire::kHeaderBytes"
        FRAME_BYTES "stepwire::kFrameBytes"
        KEY_BYTES "sizeof(uint64_t)"
        SUBMIT "STEPWIRE_SUBMIT"
        QUERY "STEPWIRE_QUERY"
        CLOSE "STEPWIRE_CLOSE"
        ABORT "STEPWIRE_ABORT"
        IS_BASE "stepwire::kIsBase"
        IS_PLACED "stepwire::kIsPlaced"
        NAMES_BASE "stepwire::kNamesBase"
        WORLD_LIMIT "stepwire::kWorldMax"
        DIM_LIMIT "stepwire::kDimMax"
        CHUNKS_LIMIT "stepwire::kChunksMax"

    ctypedef struct WireHeader "stepwire_header":
        uint64_t session
        int64_t step
        uint32_t rank, world, dim, rows, chunk, chunks, kind
        float learning_rate
        uint32_t divisor, version

    ctypedef struct Frame "stepwire::Frame":
        uint32_t length
        uint16_t op, status
        uint64_t request, table, tag

    ctypedef struct Section "stepwire::Section":
        uint64_t table
        uint32_t rows
        float learning_rate

    ctypedef struct Directory "stepwire::Directory":
        const Section* sections
        size_t count
        uint64_t rows
        uint64_t* keys
        size_t bytes_after_keys
        const uint64_t* places

    const uint64_t HAS_PLACES "stepwire::kHasPlaces"

    ctypedef struct ErrorText "stepwire_error":
        char message[1024]

    uint64_t payload_bytes "stepwire::payload_bytes" (uint64_t rows, uint64_t dim) noexcept
    size_t directory_bytes "stepwire::directory_bytes" (size_t sections) noexcept
    uint64_t* keys_of "stepwire::keys_of" (const char* payload) noexcept
    float* grads_of "stepwire::grads_of" (const char* payload, size_t rows) noexcept

    int decode_header "stepwire_decode_header" (
        const char* data, size_t size, WireHeader* header, ErrorText* error
    ) noexcept
    int decode_payload "stepwire_decode_payload" (
        const char* data, size_t size, WireHeader* header, ErrorText* error
    ) noexcept
    void encode_header "stepwire_encode_header" (const WireHeader* header, char* out) noexcept
    int decode_directory "stepwire_decode_directory" (
        const char* data, size_t size, Directory* directory, ErrorText* error
    ) noexcept
    void encode_directory "stepwire_encode_directory" (
        const Section* sections, size_t count, bint has_places, char* out
    ) noexcept
    int pack_payload "stepwire_pack" (
        const WireHeader* header, const uint64_t* keys, const float* grads, void* out,
        size_t capacity,
        size_t* size, ErrorText* error,
    ) noexcept
