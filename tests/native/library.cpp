// A server on the C interface, with a thread for each rank, and ranks that send and receive at
// once.
#include <poll.h>
#include <unistd.h>

#include <stepwire/stepwire.hpp>
#include <thread>

#include "check.hpp"

namespace {

constexpr double kPatience = 300;
constexpr uint32_t kWorld = 3, kDim = 8;
constexpr int64_t kSteps = 12;

// It sends its steps ahead on one thread, while another takes the replies.
void run_rank(const std::string& url, uint32_t rank, size_t rows) {
  stepwire::Connection server = stepwire::dial(url, kPatience);
  std::thread replies([&] {
    for (int64_t step = 0; step < kSteps; ++step) {
      if (rank == 0) server.fd();  // From here on, each call also keeps that descriptor right.
      check(server.receive(kPatience).value().size() == rows * kDim * sizeof(float), "rows come");
    }
  });
  std::vector<uint64_t> keys(rows);
  const std::vector<float> grads(rows * kDim, 1);
  for (size_t i = 0; i < rows; ++i) keys[i] = i;
  for (int64_t step = 0; step < kSteps; ++step) {
    const stepwire_header header{
        1, step, rank, kWorld, kDim, uint32_t(rows), 0, 1, STEPWIRE_SUBMIT, 1, kWorld, 1};
    // Every other step does not wait, and leaves its rest to whichever thread comes next.
    server.send({{&header, sizeof header}, keys, grads}, step % 2 ? kPatience : 0);
  }
  replies.join();
}

}  // namespace

void stress_library(uint64_t seed) {
  const size_t rows = 1 + seed * 1237 % 6000;
  stepwire::Listener listener(seed % 2 ? "tcp://127.0.0.1:0"
                                       : "shm://stress-" + std::to_string(getpid()) +
                                             "?ring_bytes=65536");
  stepwire::Coordinator coordinator;
  auto options = stepwire::table_options(kDim, STEPWIRE_SGD);
  options.initializer = STEPWIRE_CONSTANT;
  stepwire::Table table("items", options);

  const auto serve = [&] {
    stepwire::Connection peer = listener.accept(kPatience).value();
    std::vector<float> pulled(rows * kDim);
    for (int64_t step = 0; step < kSteps; ++step) {
      const std::string_view payload = peer.receive(kPatience).value();
      coordinator.exchange("items", payload, [&](const stepwire_step& merged) {
        table.apply(merged.keys, merged.header.rows, merged.grads, merged.header.learning_rate);
      });
      check(coordinator.wait("items", 1, step, kPatience) == step, "the step commits");
      table.pull(stepwire::unpack(payload).keys, rows, true, pulled.data());
      check(pulled.front() == -(step + 1) && pulled.back() == -(step + 1), "it is applied once");
      check(peer.send({pulled}, kPatience), "the reply leaves");
    }
    peer.close(kPatience);
  };
  std::vector<std::thread> threads;
  for (uint32_t rank = 0; rank < kWorld; ++rank) {
    threads.emplace_back(serve);
    threads.emplace_back(run_rank, listener.url(), rank, rows);
  }
  pollfd changes{coordinator.fd(), POLLIN, 0};
  for (uint64_t count; !coordinator.wait("items", 1, kSteps - 1, 0);) {
    check(poll(&changes, 1, kPatience * 1000) == 1 && read(changes.fd, &count, 8) == 8,
          "the descriptor tells of commits");
  }
  for (std::thread& thread : threads) thread.join();
}
