// What one core cannot avoid in a step. It is told where every row is, and hashes and checks
// nothing.
//
//   rows:  a prefetched gather, two copies of the gradients, and a prefetched update.
//   trips: for a step too small for that to count, two round trips through shared memory.
//
// Arguments: rows|trips DIM WORLD ROWS BATCHES STEPS COMMITS LR, in a folder with the raw arrays
// `table`, `ids` and `grads`. It leaves its result in `table`, and prints each step's seconds.
#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <string>
#include <thread>

#include "../native_bench.hpp"
#include "base/prefetch.hpp"
#include "kernels/widths.hpp"

namespace {

using stepwire::prefetch_row;
using stepwire::with_prefetch;

struct Job {
  size_t dim, world, rows;
  bool commits;
  float rate;
  std::span<float> table, grads;
};

#if defined(__x86_64__)
#define WIDE_VECTORS [[gnu::flatten, gnu::target_clones("avx2", "default")]]
#else
#define WIDE_VECTORS [[gnu::flatten]]
#endif

WIDE_VECTORS void gather(const Job& job, const int64_t* ids, size_t count, float* __restrict out) {
  stepwire::kernel::with_width(job.dim, [=, table = job.table.data()](auto dim) {
    const auto fetch = [=](size_t i) { prefetch_row(table + ids[i] * dim, dim); };
    with_prefetch(count, dim, fetch, [=](size_t i) {
#pragma GCC ivdep
      for (size_t j = 0; j < dim; ++j) out[i * dim + j] = table[ids[i] * dim + j];
    });
  });
}

WIDE_VECTORS void update(const Job& job, const int64_t* ids, size_t count, const float* grads) {
  stepwire::kernel::with_width(job.dim, [=, table = job.table.data(), rate = job.rate](auto dim) {
    const auto fetch = [=](size_t i) { prefetch_row(table + ids[i] * dim, dim); };
    with_prefetch(count, dim, fetch, [=](size_t i) {
#pragma GCC ivdep
      for (size_t j = 0; j < dim; ++j) table[ids[i] * dim + j] -= rate * grads[i * dim + j];
    });
  });
}

void step_alone(const Job& job, const int64_t* ids) {
  constexpr size_t kRingFloats = 64 << 10;
  static const auto pulled = bench::allocate<float>(job.rows * job.dim);
  static const auto ring = bench::allocate<float>(kRingFloats);
  static const auto held = bench::allocate<float>(job.grads.size());
  for (size_t rank = 0; rank < job.world; ++rank) {
    gather(job, ids + rank * job.rows, job.rows, pulled.data());
  }
  if (!job.commits) return;
  for (size_t at = 0; at < held.size(); at += kRingFloats) {
    const size_t floats = std::min(kRingFloats, held.size() - at);
    std::copy_n(&job.grads[at], floats, ring.data());
    std::copy_n(ring.data(), floats, &held[at]);
  }
  update(job, ids, job.world * job.rows, held.data());
}

// Another thread plays the server. Odd turns are its own.
class Trips {
 public:
  Trips(const Job& job, size_t steps)
      : job_(job),
        ids_(bench::allocate<int64_t>(job.rows)),
        floats_(bench::allocate<float>(job.grads.size())),
        pulled_(bench::allocate<float>(job.grads.size())),
        server_([this, steps] { serve(steps); }) {}

  void step(const int64_t* ids) {
    std::copy_n(ids, job_.rows, ids_.data());
    await(++turn_ + 1);
    std::ranges::copy(floats_, pulled_.data());
    std::copy_n(ids, job_.rows, ids_.data());
    std::ranges::copy(job_.grads, floats_.data());
    await(++turn_ + 1);
  }

 private:
  void serve(size_t steps) {
    for (size_t step = 0; step < steps; ++step) {
      await(4 * step + 1);
      gather(job_, ids_.data(), job_.rows, floats_.data());
      await(++turn_ + 1);
      update(job_, ids_.data(), job_.rows, floats_.data());
      ++turn_;
    }
  }
  void await(size_t turn) const {
    while (turn_.load(std::memory_order_acquire) < turn) {
    }
  }

  const Job& job_;
  const std::span<int64_t> ids_;
  const std::span<float> floats_, pulled_;
  alignas(128) std::atomic<size_t> turn_{0};
  alignas(128) std::jthread server_;
};

}  // namespace

int main(int, char** arguments) {
  const auto number = [&](int n) { return std::stoul(arguments[n]); };
  const size_t world = number(3), batches = number(5), steps = number(6);
  const Job job{number(2),
                world,
                number(4),
                number(7) != 0,
                std::stof(arguments[8]) / world,
                bench::read<float>("table"),
                bench::read<float>("grads")};
  const auto ids = bench::read<int64_t>("ids");
  const auto batch = [&](size_t step) { return &ids[step % batches * world * job.rows]; };
  if (std::string(arguments[1]) == "trips") {
    Trips trips(job, steps);
    bench::print_times(steps, [&](size_t step) { trips.step(batch(step)); });
  } else {
    bench::print_times(steps, [&](size_t step) { step_alone(job, batch(step)); });
  }
  bench::write("table", job.table);
}
