// What the benchmark's C++ programs share: raw arrays in files, and timing.
#pragma once

#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <span>
#include <vector>

namespace bench {

// Resident, in huge pages where the kernel allows, and never freed.
template <class T>
std::span<T> allocate(size_t count) {
  constexpr size_t kHugePageBytes = size_t{2} << 20;
  const size_t bytes = (count * sizeof(T) / kHugePageBytes + 1) * kHugePageBytes;
  void* memory = std::aligned_alloc(kHugePageBytes, bytes);
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<T*>(std::memset(memory, 0, bytes)), count};
}

template <class T>
std::span<T> read(const char* path) {
  const auto items = allocate<T>(std::filesystem::file_size(path) / sizeof(T));
  std::ifstream(path).read(reinterpret_cast<char*>(items.data()), items.size_bytes());
  return items;
}

template <class T>
void write(const char* path, std::span<T> items) {
  std::ofstream(path).write(reinterpret_cast<const char*>(items.data()), items.size_bytes());
}

// The seconds of each step(n), on one line.
template <class Step>
void print_times(size_t steps, Step step) {
  std::vector<std::chrono::duration<double>> times(steps);
  for (size_t n = 0; n < steps; ++n) {
    const auto start = std::chrono::steady_clock::now();
    step(n);
    times[n] = std::chrono::steady_clock::now() - start;
  }
  for (const auto time : times) std::printf("%.9f ", time.count());
  std::puts("");
}

}  // namespace bench
