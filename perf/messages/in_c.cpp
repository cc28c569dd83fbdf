// Messages between two processes, through libstepwire.
//
// Arguments: URL BYTES COUNT copying|in_place. It prints the mean seconds of a round trip, and then
// of one message in a stream that flows one way. A tenth as many of each come first, and are not
// timed. A sender has its message in a buffer of its own, and a receiver reads its last byte.
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <stepwire/stepwire.hpp>

namespace {

constexpr double kPatience = 60;
bool in_place;

void send(stepwire::Connection& peer, std::string_view message) {
  if (!in_place) return void(peer.send({message}, kPatience));
  message.copy(peer.claim(message.size(), kPatience), message.size());
  peer.send_claimed(kPatience);
}

void receive_whole(stepwire::Connection& peer, size_t bytes) {
  const std::string_view message =
      (in_place ? peer.receive_in_place(kPatience) : peer.receive(kPatience)).value();
  if (message.size() != bytes || message.back() != 'm') throw std::runtime_error("a wrong message");
}

template <class Work>
double seconds_each(size_t count, Work work) {
  work(count / 10 + 1);
  const auto start = std::chrono::steady_clock::now();
  work(count);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

// Both sides run this, and `leads` is set on the one that starts each exchange.
void run(stepwire::Connection peer, bool leads, size_t bytes, size_t count) {
  const std::string message(bytes, 'm');
  const double round_trip = seconds_each(count, [&](size_t left) {
    while (left--) {
      if (!leads) receive_whole(peer, bytes);
      send(peer, message);
      if (leads) receive_whole(peer, bytes);
    }
  });
  const double streamed = seconds_each(count, [&](size_t left) {
    while (left--) leads ? send(peer, message) : receive_whole(peer, bytes);
    leads ? receive_whole(peer, 1) : send(peer, "m");
  });
  if (leads) std::printf("%.12f %.12f\n", round_trip, streamed);
}

}  // namespace

int main(int, char** arguments) {
  const size_t bytes = std::stoul(arguments[2]), count = std::stoul(arguments[3]);
  in_place = std::string_view(arguments[4]) == "in_place";
  stepwire::Listener listener(arguments[1]);
  const std::string url = listener.url();
  if (!fork()) return run(stepwire::dial(url, kPatience), false, bytes, count), 0;
  run(listener.accept(kPatience).value(), true, bytes, count);
  int status;
  return wait(&status) < 0 || status;
}
