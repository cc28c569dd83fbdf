#include "kernels/kernels.hpp"

#include <cstdlib>
#include <cstring>

#include "kernels/initializers.hpp"
#include "kernels/packing.hpp"
#include "kernels/pooling.hpp"
#include "kernels/rows.hpp"
#include "kernels/update.hpp"

namespace stepwire {
namespace {

// `flatten` inlines a whole kernel into the wrapper, where it takes the wrapper's instruction set.
// No function outside a wrapper is ever compiled for instructions that the CPU may lack.
struct Baseline {
  template <auto kKernel, class Result, class... Args>
  [[gnu::flatten]] static Result run(Args... args) noexcept {
    return kKernel(args...);
  }
};

template <class Target>
constexpr Kernels compiled_for(const char* name) noexcept {
  return {name,
          &Target::template run<kernel::peak>,
          &Target::template run<kernel::first_not_finite>,
          &Target::template run<kernel::gather>,
          &Target::template run<kernel::add_repeats>,
          &Target::template run<kernel::write_means>,
          &Target::template run<kernel::initialize>,
          &Target::template run<kernel::update>,
          &Target::template run<kernel::copy_bounded>,
          &Target::template run<kernel::pool>,
          &Target::template run<kernel::unpool>,
          &Target::template run<kernel::narrow>,
          &Target::template run<kernel::widen>,
          &Target::template run<kernel::spread>,
          &Target::template run<kernel::sum_by_place>};
}

constexpr Kernels kBaseline = compiled_for<Baseline>("baseline");

#if defined(__x86_64__)
struct Avx2 {
  template <auto kKernel, class Result, class... Args>
  [[gnu::flatten, gnu::target("avx2")]] static Result run(Args... args) noexcept {
    return kKernel(args...);
  }
};

struct Avx512 {
  template <auto kKernel, class Result, class... Args>
  [[gnu::flatten, gnu::target("avx512f")]] static Result run(Args... args) noexcept {
    return kKernel(args...);
  }
};

constexpr Kernels kAvx2 = compiled_for<Avx2>("avx2");
constexpr Kernels kAvx512 = compiled_for<Avx512>("avx512");
#endif

const Kernels& choose() noexcept {
  const char* wanted = std::getenv("STEPWIRE_KERNELS");
  for (size_t n = 0; wanted && supported_kernels(n); ++n) {
    if (std::strcmp(supported_kernels(n)->name, wanted) == 0) return *supported_kernels(n);
  }
  return *supported_kernels(0);
}

}  // namespace

const Kernels* supported_kernels(size_t n) noexcept {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && n-- == 0) return &kAvx512;
  if (__builtin_cpu_supports("avx2") && n-- == 0) return &kAvx2;
#endif
  return n == 0 ? &kBaseline : nullptr;
}

const Kernels& kernels() noexcept {
  static const Kernels& chosen = choose();
  return chosen;
}

}  // namespace stepwire
