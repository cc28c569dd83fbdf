#include "ring/area.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "api/error.hpp"

namespace stepwire {
namespace {

char* map_area(int fd) noexcept {
  void* const base =
      mmap(nullptr, kAreaBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
  if (base == MAP_FAILED) return nullptr;
  madvise(base, kAreaBytes, MADV_DONTDUMP);  // A core dump would fill in every page.
  return static_cast<char*>(base);
}

}  // namespace

OwnArea::~OwnArea() {
  if (base_) munmap(base_, kAreaBytes);
}

int OwnArea::create() noexcept {
  Error failure;
  const auto open = [&] {
    file_ = Descriptor(memfd_create("stepwire-arrays", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  };
  if (!attempt(&failure, open)) return failure.cause ? failure.cause : ENOMEM;
  page_bytes_ = sysconf(_SC_PAGESIZE);
  const bool is_mapped = !ftruncate(fd(), kAreaBytes) &&
                         !fcntl(fd(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) &&
                         (base_ = map_area(fd()));
  return is_mapped ? 0 : errno;
}

int OwnArea::populate(size_t offset, size_t bytes) noexcept {
  while (fallocate(fd(), 0, offset, bytes)) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

void OwnArea::vacate(size_t offset, size_t bytes) noexcept {
  // In a forked child the pages are still the parent's.
  if (file_)
    madvise(base_ + offset, bytes, holds(base_ + offset, bytes) ? MADV_REMOVE : MADV_DONTNEED);
}

bool OwnArea::holds(const char* start, size_t bytes) const noexcept {
  const size_t offset = reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(base_);
  if (!base_ || offset >= kAreaBytes) return false;
  for (size_t page = offset / page_bytes_;
       page < detached_.size() && page * page_bytes_ < offset + bytes; ++page) {
    if (detached_[page]) return false;
  }
  return true;
}

bool OwnArea::detach(const char* start, size_t bytes) noexcept {
  if (!bytes) return true;
  const size_t first = (start - base_) / page_bytes_;
  const size_t end = (start - base_ + bytes - 1) / page_bytes_ + 1;
  const size_t size = (end - first) * page_bytes_;
  Error failure;
  if (!attempt(&failure, [&] { detached_.resize(std::max(end, detached_.size())); })) return false;
  // The copy takes the pages' place in one call, since other threads may be reading them.
  char* const pages = base_ + first * page_bytes_;
  void* const copy =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return false;
  std::memcpy(copy, pages, size);
  if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, pages) == MAP_FAILED) {
    munmap(copy, size);
    return false;
  }
  std::fill(detached_.begin() + first, detached_.begin() + end, true);
  return true;
}

PeerArea::PeerArea(const Descriptor& file) {
  struct stat facts;
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(file.get(), &facts) ||
      static_cast<size_t>(facts.st_size) != kAreaBytes) {
    throw Error(STEPWIRE_BAD_REQUEST, {"an area is a sealed memfd of 16 GiB"});
  }
  // Under a limit on its address space, a server keeps that for its tables.
  if (rlimit space; getrlimit(RLIMIT_AS, &space) || space.rlim_cur != RLIM_INFINITY)
    throw os_error(ENOMEM);
  if (!(base_ = map_area(file.get()))) throw os_error(errno);
  if (madvise(base_, kAreaBytes, MADV_DONTFORK) || !guard_.cover(base_, kAreaBytes)) {
    munmap(base_, kAreaBytes);
    throw os_error(ENOMEM);
  }
}

PeerArea::~PeerArea() {
  guard_.release();
  if (!origin_.is_inherited()) munmap(base_, kAreaBytes);
}

}  // namespace stepwire
