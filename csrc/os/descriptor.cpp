#include "os/descriptor.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

#include "api/error.hpp"

namespace stepwire {
namespace {

std::mutex owned_mutex;

// Each descriptor has a flag. The vector is never destroyed, as threads outlive static destructors.
std::vector<bool>& owned() {
  static auto* const descriptors = new std::vector<bool>;
  return *descriptors;
}

void close_owned_in_child() noexcept {
  for (size_t fd = 0; fd < owned().size(); ++fd) {
    if (owned()[fd]) ::close(fd);
  }
  owned().clear();
  ++Origin::current_generation;
  owned_mutex.unlock();
}

}  // namespace

uint32_t Origin::current_generation = 0;

Origin::Origin() noexcept : generation_(current_generation) {
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] { owned_mutex.lock(); }, [] { owned_mutex.unlock(); }, close_owned_in_child);
}

void Origin::check(const char* what) const {
  if (!is_inherited()) return;
  throw Error(STEPWIRE_FORKED,
              {"this ", what, " belongs to the parent process; make a new one in the child"});
}

Descriptor::Descriptor(int result) : fd_(checked(result)) {
  try {
    const std::lock_guard lock(owned_mutex);
    if (owned().size() <= static_cast<size_t>(fd_)) owned().resize(2 * size_t{1} * fd_ + 64);
    owned()[fd_] = true;
  } catch (const std::bad_alloc&) {
    ::close(fd_);
    throw;
  }
}

void Descriptor::close() noexcept {
  if (const int fd = release(); fd >= 0) ::close(fd);
}

int Descriptor::release() noexcept {
  const int fd = get();
  fd_ = -1;
  if (fd < 0) return fd;
  const std::lock_guard lock(owned_mutex);
  owned()[fd] = false;
  return fd;
}

}  // namespace stepwire
