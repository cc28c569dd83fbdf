#include "transports/rdma/verbs/pinned_ring.hpp"

#include <sys/mman.h>

#include <cerrno>

namespace stepwire {

int PinnedRing::pin(ibv_pd* domain, size_t bytes, int access) noexcept {
  void* const space =
      mmap(nullptr, 2 * bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (space == MAP_FAILED) return errno;
  data_ = static_cast<char*>(space);
  bytes_ = bytes;
  // An old size of 0 asks for another view of the same pages.
  if (mremap(data_, 0, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, data_ + bytes) == MAP_FAILED ||
      madvise(data_, 2 * bytes, MADV_DONTFORK)) {
    return errno;
  }
  region_ = ibv_reg_mr(domain, data_, bytes, access);
  return region_ ? 0 : errno;
}

void PinnedRing::release() noexcept {
  if (origin_.is_inherited()) return;  // A forked child has no copy of the memory.
  if (region_) ibv_dereg_mr(region_);
  if (data_) munmap(data_, 2 * bytes_);
  region_ = nullptr;
  data_ = nullptr;
}

}  // namespace stepwire
