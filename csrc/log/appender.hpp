#pragma once

#include <cstdint>
#include <optional>

#include "merge/merge.hpp"

namespace stepwire {

// Writes records to a file: a header, the body, and the body's checksum. docs/internals/formats.md
// has the format. A record of any size passes through one buffer.
class Appender {
 public:
  // False when memory is short. `fd` stays the caller's. With `sync`, all that has been logged
  // so far must be on the disk.
  [[nodiscard]] bool attach(int fd, uint64_t size, bool sync) noexcept;

  void begin(uint32_t kind, uint64_t body_bytes) noexcept;
  void add(const void* bytes, size_t count) noexcept;
  void add_sums(const Merged& merge) noexcept;
  // A record that is not `awaited` holds no reply back, and shares the sync of the next one.
  void end(bool awaited) noexcept;
  // Brings the records so far to the disk, if the log is to be synced. Several may share a sync.
  void sync() noexcept;
  // Another has synced so many bytes of this log, and all earlier logs. Later records say so.
  void set_synced(uint64_t bytes) noexcept { synced_ = std::max(bytes, synced_.value_or(0)); }
  // An errno, or 0. After a failure nothing more is written.
  int failure() const noexcept { return failure_; }
  void fail(int failure) noexcept { failure_ = failure; }

  bool owes_sync = false;  // No reply may go out meanwhile.

  uint64_t size() const noexcept { return size_; }

 private:
  void sum_buffered() noexcept;
  void flush() noexcept;
  void write_directly_until(size_t end) noexcept;
  void write_until(size_t end) noexcept;

  int fd_ = -1;
  bool sync_ = false, can_write_directly_ = false;
  int failure_ = 0;
  uint64_t size_ = 0;
  std::optional<uint64_t> synced_;
  Array<char> memory_;
  // The buffer starts on a block, and a byte has the same place in its block as in the file.
  char* buffer_ = nullptr;
  size_t capacity_ = 0;
  size_t written_ = 0, buffered_ = 0;  // The bytes between these two have yet to be written.
  size_t summed_ = 0;                  // The buffered bytes that `crc_` covers, or need not.
  uint32_t crc_ = 0;
};

}  // namespace stepwire
