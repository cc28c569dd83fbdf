#include "transports/rdma/verbs/places.hpp"

#include <cerrno>

namespace stepwire {

int OwnPlaces::open(ibv_pd* domain, uint64_t owner, char* start, size_t bytes,
                    uint64_t* place) noexcept {
  if (!open_.reserve(count_ + 1, count_)) return ENOMEM;
  // Verbs lets us choose the address, as long as it lies in its page as the real one does.
  const uint32_t address = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(start));
  const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING;
  ibv_mr* const region = ibv_reg_mr_iova2(domain, start, bytes, address, access);
  if (!region) return errno;
  open_[count_++] = {owner, region};
  *place = uint64_t{region->rkey} << 32 | address;
  return 0;
}

bool OwnPlaces::close(uint64_t owner) noexcept {
  if (origin_.is_inherited()) return true;  // A forked child would close its parent's.
  bool are_closed = true;
  for (size_t n = count_; n--;) {
    if (owner != kEveryone && open_[n].owner != owner) continue;
    if (ibv_dereg_mr(open_[n].region)) {
      are_closed = false;
    } else {
      open_[n] = open_[--count_];
    }
  }
  return are_closed;
}

bool Diversions::add(uint64_t start, size_t bytes, uint64_t place, uint64_t offset) noexcept {
  const Diversion added{start, start + bytes, (place & UINT32_MAX) + offset,
                        static_cast<uint32_t>(place >> 32)};
  char* const room = queue_.claim(sizeof added);
  if (!room) return false;
  std::memcpy(room, &added, sizeof added);
  queue_.push(sizeof added);
  return true;
}

Diversion Diversions::next(uint64_t position) noexcept {
  for (Diversion first; queue_.size(); queue_.pop(sizeof first)) {
    std::memcpy(&first, queue_.front(), sizeof first);
    if (position < first.end) return first;
  }
  return {UINT64_MAX, UINT64_MAX, 0, 0};
}

}  // namespace stepwire
