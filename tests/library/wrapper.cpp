// Calls everything in <stepwire/stepwire.hpp>. It exits with the number of a line that is not so.
#include <cstdlib>
#include <stepwire/stepwire.hpp>
#include <thread>

#define CHECK(condition) ((condition) ? void() : std::exit(__LINE__))

template <class Work>
bool is_refused(stepwire_status status, std::string_view says, Work work) {
  try {
    work();
    return false;
  } catch (const stepwire::Error& error) {
    return error.status() == status && std::string_view(error.what()).find(says) != says.npos;
  }
}

int main() {
  const uint64_t keys[] = {1, 2};
  const float ones[] = {1, 1};
  stepwire::Payload payload{STEPWIRE_HEADER_DEFAULTS, keys, ones};
  payload.header.session = payload.header.dim = 1;
  payload.header.rows = 2;

  stepwire::Listener listener("tcp://127.0.0.1:0");
  CHECK(!listener.accept(0) && listener.fd() >= 0);
  std::thread rank([&] {
    stepwire::Connection server = stepwire::dial(listener.url(), 30);
    CHECK(server.send({stepwire::pack(payload)}, 30) && server.flush(30));
    CHECK(server.receive(30) == "done");
  });
  stepwire::Connection peer = listener.accept(30).value();
  const std::string message(peer.receive(30).value());
  CHECK(stepwire::unpack(message).keys[1] == 2 && !peer.receive(0) && peer.fd() >= 0);
  peer.send({std::string_view("do"), std::string("ne")}, 30);
  rank.join();
  CHECK(is_refused(STEPWIRE_CLOSED, "[closed]", [&] { peer.receive(30); }));
  peer.close(0);
  CHECK(is_refused(STEPWIRE_BAD_ARGUMENT, "NULL", [&] { peer.receive(0); }));

  stepwire::Table table("items", stepwire::table_options(1, STEPWIRE_SGD));
  const std::string empty = table.digest();
  table.assign(keys, 2, ones);
  stepwire::Coordinator coordinator;
  CHECK(!coordinator.wait("items", 1, 0, 0) && coordinator.fd() >= 0);
  CHECK(0 == coordinator.exchange("items", message, [&](const stepwire_step& step) {
    table.apply(step.keys, step.header.rows, step.grads, 3);
  }));
  CHECK(coordinator.wait("items", 1, 0, 0) == 0);
  float row = 0;
  table.pull(keys, 1, false, &row);
  CHECK(row == -2 && table.rows() == 2);
  table.erase(keys, 2);
  CHECK(table.digest() == empty);

  coordinator.fail("items", 1, "of a test");
  CHECK(is_refused(STEPWIRE_SESSION_FAILED, "of a test",
                   [&] { coordinator.wait("items", 1, 1, 30); }));
  CHECK(is_refused(STEPWIRE_APPLY_FAILED, "no disk", [&] {
    coordinator.exchange("a", message, [](auto&) { throw std::runtime_error("no disk"); });
  }));
  CHECK(is_refused(STEPWIRE_APPLY_FAILED, "unknown",
                   [&] { coordinator.exchange("b", message, [](auto&) { throw 7; }); }));

  // The C interface forbids this, and still fails the session in good order.
  stepwire_coordinator* plain = nullptr;
  CHECK(!stepwire_coordinator_create(nullptr, &plain, nullptr));
  const auto throws = [](auto...) -> int { throw std::runtime_error("no disk"); };
  int64_t committed = 0;
  for (const stepwire_status want : {STEPWIRE_APPLY_FAILED, STEPWIRE_SESSION_FAILED}) {
    CHECK(want == stepwire_exchange(plain, "c", message.data(), message.size(), throws, nullptr,
                                    &committed, nullptr));
  }
  stepwire_coordinator_destroy(plain);
}
