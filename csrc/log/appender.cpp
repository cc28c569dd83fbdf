#include "log/appender.hpp"

#include <fcntl.h>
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

}  // namespace

bool Appender::attach(int fd, uint64_t size, bool sync) noexcept {
  fd_ = fd;
  size_ = started_ = size;
  sync_ = sync;
  synced_ = sync ? std::optional(size) : std::nullopt;
  return buffer_.reserve(kBufferBytes);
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
    if (buffered_ == kBufferBytes) flush(), start_writeback();
    const size_t piece = std::min(count - done, kBufferBytes - buffered_);
    std::memcpy(&buffer_[buffered_], static_cast<const char*>(bytes) + done, piece);
    buffered_ += piece;
    done += piece;
  }
}

void Appender::add_sums(const Merged& merge) noexcept {
  const uint32_t dim = merge.dim();
  const size_t row_bytes = dim * sizeof(float);
  for (size_t done = 0; done < merge.size();) {
    const size_t rows = std::min(merge.size() - done, (kBufferBytes - buffered_) / row_bytes);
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

// The disk works on a long record while the rest of it is written. A failure shows in the sync.
void Appender::start_writeback() noexcept {
  if (!sync_) return;
  // The last page is still being filled, and a write to it could have to wait for the disk.
  const uint64_t end = size_ - size_ % getpagesize();
  if (end > started_) sync_file_range(fd_, started_, end - started_, SYNC_FILE_RANGE_WRITE);
  started_ = end;
}

void Appender::sum_buffered() noexcept {
  crc_ = crc32c(crc_, &buffer_[summed_], buffered_ - summed_);
  summed_ = buffered_;
}

void Appender::flush() noexcept {
  sum_buffered();
  for (size_t done = 0; done < buffered_ && !failure_;) {
    const ssize_t written = pwrite(fd_, &buffer_[done], buffered_ - done, size_);
    if (written < 0) {
      if (errno != EINTR) failure_ = errno;
      continue;
    }
    done += written;
    size_ += written;
  }
  buffered_ = summed_ = 0;
}

}  // namespace stepwire
