// Runs the library's threads against each other for some seconds, for the sanitizers to watch.
#include <cinttypes>

#include "check.hpp"
#include "os/clock.hpp"

int main(int count, char** arguments) {
  check(count == 2, "the one argument is the seconds to run for");
  const int64_t end_ns = stepwire::now_ns() + std::atof(arguments[1]) * 1e9;
  constexpr uint64_t kRoundsMin = 6;  // One for each optimizer.
  uint64_t round = 0;
  for (; round < kRoundsMin || stepwire::now_ns() < end_ns; ++round) {
    stress_library(round);
    stress_ring(round);
    stress_table(round);
  }
  std::printf("%" PRIu64 " rounds\n", round);
}
