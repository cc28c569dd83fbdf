#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>

inline void check(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "not so: %s\n", what);
  std::abort();
}

// Each is one round, with sizes and settings that follow from the seed.
void stress_library(uint64_t seed);
void stress_ring(uint64_t seed);
void stress_table(uint64_t seed);
