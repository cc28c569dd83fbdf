// What two cores cannot avoid in a step. They are told where every row is, and hash, check and copy
// nothing.
//
//   rows:  a prefetched gather and a prefetched update, with half of the rows on each core.
//   trips: for a step too small for that to count, two round trips through shared memory.
//
// Arguments: rows|trips DIM WORLD ROWS BATCHES STEPS COMMITS LR, in a folder with the raw arrays
// `table`, `ids` and `grads`. It leaves its result in `table`, and prints each step's seconds.
#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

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

// `position(i)` tells which of the ids and gradients is the i-th to apply.
inline void update(const Job& job, const int64_t* ids, size_t count, const float* grads,
                   auto position) {
  stepwire::kernel::with_width(job.dim, [=, table = job.table.data(), rate = job.rate](auto dim) {
    const auto fetch = [=](size_t i) {
      prefetch_row(table + ids[position(i)] * dim, dim);
      prefetch_row(grads + position(i) * dim, dim);
    };
    with_prefetch(count, 2 * dim, fetch, [=](size_t i) {
      const size_t at = position(i);
#pragma GCC ivdep
      for (size_t j = 0; j < dim; ++j) table[ids[at] * dim + j] -= rate * grads[at * dim + j];
    });
  });
}

WIDE_VECTORS void update_all(const Job& job, const int64_t* ids, const float* grads) {
  update(job, ids, job.rows, grads, [](size_t i) { return i; });
}

WIDE_VECTORS void update_some(const Job& job, const int64_t* ids, std::span<const uint32_t> some) {
  update(job, ids, some.size(), job.grads.data(), [=](size_t i) { return some[i]; });
}

class Halves {
 public:
  Halves(const Job& job, std::span<const int64_t> ids, size_t steps)
      : job_(job), ids_(ids), pulled_(bench::allocate<float>(job.grads.size())) {
    owned_.resize(2 * ids.size() / size());
    for (size_t at = 0; at < ids.size(); ++at)
      owned_[at / size() * 2 + ids[at] % 2].push_back(at % size());
    helper_ = std::jthread([this, steps] {
      for (size_t step = 0; step < steps; ++step) run(step, 1);
    });
  }

  void run(size_t step, size_t half) {
    const size_t batch = step % (owned_.size() / 2), first = half * size() / 2;
    const int64_t* const ids = &ids_[batch * size()];
    meet(3 * step + 1);
    gather(job_, ids + first, size() / 2, &pulled_[first * job_.dim]);
    meet(3 * step + 2);
    if (job_.commits) update_some(job_, ids, owned_[2 * batch + half]);
    meet(3 * step + 3);
  }

 private:
  size_t size() const { return job_.world * job_.rows; }
  void meet(size_t count) {
    for (++arrivals_; arrivals_ < 2 * count;) {
    }
  }

  const Job& job_;
  const std::span<const int64_t> ids_;
  const std::span<float> pulled_;
  std::vector<std::vector<uint32_t>> owned_;  // The positions that each core updates, by batch.
  alignas(128) std::atomic<size_t> arrivals_{0};
  alignas(128) std::jthread helper_;
};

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
      update_all(job_, ids_.data(), floats_.data());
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
    Halves halves(job, ids, steps);
    bench::print_times(steps, [&](size_t step) { halves.run(step, 0); });
  }
  bench::write("table", job.table);
}
