// Sums the rows of each bag of ids, and sends the gradient of those sums back to the rows.
#pragma once

#include "base/prefetch.hpp"
#include "kernels/kernels.hpp"
#include "kernels/widths.hpp"

namespace stepwire::kernel {

// A feature's bags lie too far apart for the CPU to fetch them ahead by itself.
inline constexpr size_t kBagsAhead = 16;

// Calls visit(bag, first, end, scale) for each bag, whose ids are at those positions.
inline void for_each_bag(const Bags& bags, auto visit) noexcept {
  for (size_t bag = 0; bag < bags.count; ++bag) {
    const size_t first = bags.offsets ? bags.offsets[bag] - bags.offsets[0] : bag;
    const size_t end = bags.offsets ? bags.offsets[bag + 1] - bags.offsets[0] : bag + 1;
    visit(bag, first, end, bags.is_mean && end > first ? 1.0f / (end - first) : 1.0f);
  }
}

inline void add_scaled(float* __restrict to, const float* __restrict from, float scale,
                       auto dim) noexcept {
  const size_t count = dim;  // GCC ignores the pragma on a loop whose test calls a conversion.
#pragma GCC ivdep
  for (size_t i = 0; i < count; ++i) to[i] += scale * from[i];
}

// A wide row is summed a piece at a time, so that the sum stays in registers.
inline void pool(const Bags* given, const float* rows, float* out) noexcept {
  constexpr size_t kPieceFloats = 128;
  const Bags bags = *given;
  for (size_t start = 0; start < bags.dim; start += kPieceFloats) {
    with_width(std::min(kPieceFloats, bags.dim - start), [=](auto width) {
      for_each_bag(bags, [=](size_t bag, size_t first, size_t end, float scale) {
        if (bag + kBagsAhead < bags.count)
          prefetch_row<prefetch_to_write>(out + (bag + kBagsAhead) * bags.stride + start, width);
        float sum[kPieceFloats];
        for (size_t i = 0; i < width; ++i) sum[i] = 0;
        for (size_t at = first; at < end; ++at) {
          const float* const row = rows + bags.places[at] * bags.dim + start;
          add_scaled(sum, row, bags.weights ? bags.weights[at] : 1.0f, width);
        }
        float* const result = out + bag * bags.stride + start;
        for (size_t i = 0; i < width; ++i) result[i] = scale * sum[i];
      });
    });
  }
}

inline void unpool(const Bags* given, const float* gradient, float* sums) noexcept {
  const Bags bags = *given;
  with_width(bags.dim, [=](auto dim) {
    for_each_bag(bags, [=](size_t bag, size_t first, size_t end, float scale) {
      if (bag + kBagsAhead < bags.count)
        prefetch_row(gradient + (bag + kBagsAhead) * bags.stride, dim);
      for (size_t at = first; at < end; ++at) {
        add_scaled(sums + bags.places[at] * dim, gradient + bag * bags.stride,
                   bags.weights ? bags.weights[at] * scale : scale, dim);
      }
    });
  });
}

}  // namespace stepwire::kernel
