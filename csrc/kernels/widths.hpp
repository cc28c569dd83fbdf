#pragma once

#include <cstddef>
#include <type_traits>

namespace stepwire::kernel {

template <size_t kDim>
using Width = std::integral_constant<size_t, kDim>;

// Calls work(dim), with dim as a constant if it is a usual one. A row then takes no inner loop, so
// the CPU looks more rows ahead, and waits for several of them at once.
template <class Work>
inline auto with_width(size_t dim, Work work) noexcept {
  switch (dim) {
    case 1:
      return work(Width<1>{});
    case 8:
      return work(Width<8>{});
    case 16:
      return work(Width<16>{});
    case 32:
      return work(Width<32>{});
    case 64:
      return work(Width<64>{});
    case 128:
      return work(Width<128>{});
    default:
      return work(dim);
  }
}

}  // namespace stepwire::kernel
