#pragma once

#include "base/scratch.hpp"
#include "base/thread_pool.hpp"
#include "table/lookups.hpp"

namespace stepwire {

// What the tables of one thread share. They take turns, so one set of working arrays serves all.
struct Storage {
  Storage() noexcept { scratch.count_in(&budget); }

  // Gives back the scratch that has not been needed since the last call.
  void trim() noexcept {
    if (scratch.trim()) lookups.forget_all();
  }

  // Makes room for a change of so many unique keys, which were merged from so many rows.
  [[nodiscard]] bool reserve(size_t keys, size_t rows) noexcept {
    return found.reserve(keys) && arrivals.reserve(keys) && targets.reserve(keys) &&
           recalled.reserve(rows);
  }

  ThreadPool threads;
  Budget budget;
  Watching watching{&budget};
  Scratch scratch;
  Lookups lookups{&scratch};

  // Each table of the change being made has a stretch of these arrays.
  Scratch::Of<Entries::Id> found{&scratch};
  Scratch::Of<Entries::Arrival> arrivals{&scratch};
  Scratch::Of<float*> targets{&scratch};
  Scratch::Of<Entries::Id> recalled{&scratch};
  Scratch::Of<float> private_sums{&scratch};
};

}  // namespace stepwire
