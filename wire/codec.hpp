// Declares the codec to C++. The codec is written in Cython, in _core.pyx, which also defines the
// codec's public functions. The compiler checks these declarations against it.
#pragma once

#include <stepwire/stepwire.h>

#include <bit>

namespace stepwire {

using Header = stepwire_header;

// The header of every message on a connection. docs/internals/protocol.md describes the fields.
struct Frame {
  uint32_t length;
  uint16_t op, status;
  uint64_t request, table, tag;
};

// One table's rows in a step or a pull. A directory is a u64 count, and then so many of these.
struct Section {
  uint64_t table;  // The table's position in the session or, in a pull with no session, its id.
  uint32_t rows;
  float learning_rate;
};

// A directory that has been checked, where it lies. The keys of all its sections follow it.
struct Directory {
  const Section* sections;
  size_t count;
  uint64_t rows;
  uint64_t* keys;
  size_t bytes_after_keys;
  // If the floats are in the client's area, the keys are followed by where each section's start,
  // and then by the peak of them all. Otherwise `places` is null.
  const uint64_t* places;
};

// This bit of a directory's count says that it has places.
inline constexpr uint64_t kHasPlaces = uint64_t{1} << 63;

// With the first `status`, the server keeps a seat's pull and its reply, as a base. With the
// second, a pull has a base's id in place of its directory and keys, and gets patches to that
// reply.
inline constexpr uint16_t kIsBase = 1, kNamesBase = 2;
// A frame of rows has this for its `table` if its body has gone to a place, and not to the ring.
inline constexpr uint64_t kIsPlaced = 1;

constexpr size_t directory_bytes(size_t sections) noexcept {
  return sizeof(uint64_t) + sections * sizeof(Section);
}

inline constexpr size_t kHeaderBytes = 56, kFrameBytes = 32;
inline constexpr uint32_t kWorldMax = 65536, kDimMax = 65536, kChunksMax = 1048576;

// The three structs lie in memory exactly as they do on the wire.
static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(Header) == kHeaderBytes && sizeof(Frame) == kFrameBytes &&
              sizeof(Section) == 16);

constexpr uint64_t payload_bytes(uint64_t rows, uint64_t dim) noexcept {
  return kHeaderBytes + rows * (sizeof(uint64_t) + sizeof(float) * dim);
}

// `payload` must start on an 8-byte boundary.
inline uint64_t* keys_of(const char* payload) noexcept {
  return reinterpret_cast<uint64_t*>(const_cast<char*>(payload) + kHeaderBytes);
}
inline float* grads_of(const char* payload, size_t rows) noexcept {
  return reinterpret_cast<float*>(keys_of(payload) + rows);
}

}  // namespace stepwire

extern "C" {
// The two decoders write a message only if `error` is not null. The first allows any bytes to
// follow.
stepwire_status stepwire_decode_header(const char* data, size_t size, stepwire_header* header,
                                       stepwire_error* error);
stepwire_status stepwire_decode_payload(const char* data, size_t size, stepwire_header* header,
                                        stepwire_error* error);
void stepwire_encode_header(const stepwire_header* header, char* out);
// `data` must start on an 8-byte boundary.
stepwire_status stepwire_decode_directory(const char* data, size_t size,
                                          stepwire::Directory* directory, stepwire_error* error);
void stepwire_encode_directory(const stepwire::Section* sections, size_t count, int has_places,
                               char* out);
void stepwire_decode_frame(const char* data, stepwire::Frame* frame);
void stepwire_encode_frame(const stepwire::Frame* frame, char* out);
}
