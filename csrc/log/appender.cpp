#include "log/appender.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "log/crc32c.hpp"

namespace stepwire {
namespace {

struct Header {
  char magic[4];
  uint32_t kind;
  uint64_t body_bytes;
  // One more than the bytes before this record that are not known to be on the disk, or kUnknown.
  uint32_t sync_lag;
  uint32_t crc;  // The checksum of the bytes before this field.
};
constexpr uint32_t kUnknown = 2;  // No record has one byte, so this is no distance.
static_assert(sizeof(Header) == 24 && std::has_unique_object_representations_v<Header>);

constexpr size_t kBlockBytes = 4096;
// A synced log writes long runs past the page cache. That saves a copy and fresh pages for each
// step, but costs one more wait for the disk, so shorter runs do not.
constexpr size_t kDirectBytesMin = 1 << 20, kDirectBufferBytes = 4 << 20;
constexpr size_t kCachedBufferBytes = 256 << 10;  // This stays in the processor's cache.

}  // namespace

bool Appender::attach(int fd, uint64_t size, bool sync) noexcept {
  fd_ = fd;
  size_ = size;
  sync_ = can_write_directly_ = sync;
  synced_ = sync ? std::optional(size) : std::nullopt;
  capacity_ = sync ? kDirectBufferBytes : kCachedBufferBytes;
  // A direct write pins its pages and hands each to the disk, so fewer of them are quicker.
  const size_t page = sync ? kHugePageBytes : kBlockBytes;
  if (!memory_.reserve(capacity_ + page)) return false;
  buffer_ = memory_.data() + -reinterpret_cast<uintptr_t>(memory_.data()) % page;
  if (sync) madvise(buffer_, capacity_, MADV_HUGEPAGE);
  written_ = buffered_ = summed_ = size_ % kBlockBytes;
  return true;
}

void Appender::begin(uint32_t kind, uint64_t body_bytes) noexcept {
  const bool is_known = synced_ && size_ - *synced_ < UINT32_MAX;
  const uint32_t sync_lag = is_known ? size_ - *synced_ + 1 : kUnknown;
  Header header{{'s', 'w', 'l', 'g'}, kind, body_bytes, sync_lag, 0};
  header.crc = crc32c(0, reinterpret_cast<const char*>(&header), offsetof(Header, crc));
  add(&header, sizeof header);
  summed_ = buffered_;
  crc_ = 0;
}

void Appender::add(const void* bytes, size_t count) noexcept {
  for (size_t done = 0; done < count;) {
    if (buffered_ == capacity_) flush();
    const size_t piece = std::min(count - done, capacity_ - buffered_);
    std::memcpy(&buffer_[buffered_], static_cast<const char*>(bytes) + done, piece);
    buffered_ += piece;
    done += piece;
  }
}

void Appender::add_sums(const Merged& merge) noexcept {
  const uint32_t dim = merge.dim();
  const size_t row_bytes = dim * sizeof(float);
  for (size_t done = 0; done < merge.size();) {
    const size_t rows = std::min(merge.size() - done, (capacity_ - buffered_) / row_bytes);
    kernels().gather(merge.sums() + done, rows, dim, &buffer_[buffered_]);
    buffered_ += rows * row_bytes;
    done += rows;
    if (done < merge.size()) add(merge.sums()[done++], row_bytes);  // This row spans a flush.
  }
}

void Appender::end(bool awaited) noexcept {
  sum_buffered();
  const uint32_t crc = crc_;
  add(&crc, sizeof crc);
  flush();
  if (awaited) owes_sync = sync_;
}

void Appender::sync() noexcept {
  owes_sync = false;
  if (!sync_ || failure_ || synced_ == size_) return;
  if (fdatasync(fd_)) return fail(errno);
  synced_ = size_;
}

void Appender::sum_buffered() noexcept {
  crc_ = crc32c(crc_, &buffer_[summed_], buffered_ - summed_);
  summed_ = buffered_;
}

void Appender::flush() noexcept {
  sum_buffered();
  if (can_write_directly_ && buffered_ - written_ >= kDirectBytesMin) {
    write_until(round_up(written_, kBlockBytes));
    write_directly_until(buffered_ - buffered_ % kBlockBytes);
  }
  write_until(buffered_);
  written_ = buffered_ = summed_ = size_ % kBlockBytes;
}

// A file system that has no direct writes, or wants larger blocks, gets the same bytes as usual.
void Appender::write_directly_until(size_t end) noexcept {
  if (failure_) return;
  can_write_directly_ = fcntl(fd_, F_SETFL, O_DIRECT) == 0;
  if (!can_write_directly_) return;
  write_until(end);
  if (failure_ == EINVAL) failure_ = 0, can_write_directly_ = false;
  if (fcntl(fd_, F_SETFL, 0)) fail(errno);
}

void Appender::write_until(size_t end) noexcept {
  while (written_ < end && !failure_) {
    const ssize_t count = pwrite(fd_, &buffer_[written_], end - written_, size_);
    if (count >= 0) {
      written_ += count;
      size_ += count;
    } else if (errno != EINTR) {
      failure_ = errno;
    }
  }
}

}  // namespace stepwire
