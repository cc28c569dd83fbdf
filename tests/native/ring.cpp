// Both ends use one address, since TSan cannot tell that two mappings are the same memory.
#include "ring/ring.hpp"

#include <sched.h>

#include <algorithm>
#include <random>
#include <thread>
#include <vector>

#include "base/spinner.hpp"
#include "check.hpp"

namespace {

// Stands for the socket. It is relaxed, so that it orders nothing that the ring should.
class Bell {
 public:
  void ring() { rung_.store(true, std::memory_order_relaxed); }
  void wait() {
    const int64_t deadline = stepwire::now_ns() + 60'000'000'000;
    while (!rung_.exchange(false, std::memory_order_relaxed)) {
      check(stepwire::now_ns() < deadline, "a sleeper is woken");
      sched_yield();
    }
  }

 private:
  std::atomic<bool> rung_{false};
};

template <class End>
void sleep_on(End& end, Bell& bell) {
  if (end.prepare_sleep()) bell.wait();
  end.wake();
}

char byte_at(size_t position) { return static_cast<char>(position % 251); }

}  // namespace

void stress_ring(uint64_t seed) {
  const size_t capacity = size_t{64} << seed % 8, total = 100 * capacity;
  std::vector<char> data(capacity);
  stepwire::RingControl control{};
  Bell for_reader, for_writer;
  const auto some = [&](std::mt19937_64& random, size_t done, size_t limit) {
    return std::min({1 + random() % capacity, limit, total - done, capacity - done % capacity});
  };

  std::thread writing([&] {
    std::mt19937_64 random(seed);
    stepwire::RingWriter writer;
    writer.attach(&control, data.data(), capacity);
    for (size_t done = 0; done < total;) {
      const size_t count = some(random, done, writer.room(1 + random() % capacity));
      check(!writer.corrupt(), "the reader's cursor is possible");
      for (size_t i = 0; i < count; ++i) writer.cursor()[i] = byte_at(done++);
      if (!count) {
        sleep_on(writer, for_writer);
      } else if (writer.publish(count)) {
        for_reader.ring();
      }
    }
  });

  std::mt19937_64 random(~seed);
  stepwire::RingReader reader;
  reader.attach(&control, data.data(), capacity);
  for (size_t done = 0; done < total;) {
    const size_t count = some(random, done, reader.available(1 + random() % capacity));
    check(!reader.corrupt(), "the writer's cursor is possible");
    for (size_t i = 0; i < count; ++i) {
      check(reader.cursor()[i] == byte_at(done++), "every byte arrives in order");
    }
    if (!count) {
      sleep_on(reader, for_reader);
    } else if (reader.consume(count)) {
      for_writer.ring();
    }
  }
  writing.join();
}
