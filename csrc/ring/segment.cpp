#include "ring/segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>

namespace stepwire {

bool RingSegment::map(int fd, size_t ring_bytes, bool is_server) noexcept {
  bytes_ = kControlBytes + 4 * ring_bytes;
  void* space = mmap(nullptr, bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (space == MAP_FAILED) return false;
  base_ = static_cast<char*>(space);
  const auto place = [&](char* at, size_t bytes, size_t offset) {
    return mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE, fd,
                offset) != MAP_FAILED;
  };
  char* const rings = base_ + kControlBytes;
  bool placed = place(base_, kControlBytes, 0);
  for (size_t view = 0; placed && view < 4; ++view) {
    placed = place(rings + view * ring_bytes, ring_bytes, kControlBytes + view / 2 * ring_bytes);
  }
  if (!placed || madvise(base_, bytes_, MADV_DONTFORK)) {
    const int cause = errno;
    unmap();
    errno = cause;
    return false;
  }
  RingControl* const control = reinterpret_cast<RingControl*>(base_);
  const size_t out = is_server, in = !is_server;
  writer.attach(control + out, rings + out * 2 * ring_bytes, ring_bytes);
  reader.attach(control + in, rings + in * 2 * ring_bytes, ring_bytes);
  return true;
}

void RingSegment::unmap() noexcept {
  if (mapped()) munmap(base_, bytes_);
  base_ = nullptr;
}

int reserve_pages(int fd, size_t bytes) noexcept {
  int cause;
  do cause = posix_fallocate(fd, 0, bytes);
  while (cause == EINTR);
  return cause;
}

}  // namespace stepwire
