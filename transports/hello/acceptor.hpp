#pragma once

#include <list>
#include <vector>

#include "os/polling.hpp"
#include "transports/hello/hello.hpp"

namespace stepwire {

struct AcceptorOptions {
  Service service = Service::kTables;
  std::string token;       // With an empty token, only this process's user is admitted.
  std::string read_token;  // A peer that proves this token gets a read-only link.
  bool insecure = false;   // With an empty token, this admits everyone.
  Welcome welcome{};
  // The next three fields have the names and defaults of those in stepwire.Limits.
  double hello_seconds = 5;
  size_t hellos = 256;
  size_t connections = 1 << 17;
};

// Accepts connections and answers their hellos side by side, so that no stranger gets any further.
// One thread uses it at a time, and nothing here blocks.
class Acceptor {
 public:
  // The listeners must outlive the acceptor.
  Acceptor(std::vector<StreamListener*> listeners, AcceptorOptions options);
  ~Acceptor();

  // The descriptor is readable when accept() has something to do.
  int fd() const noexcept { return epoll_.fd(); }
  // Does what can be done now, and returns the next connection that it admits, or null.
  // `open_connections` is how many of those the caller still has.
  std::unique_ptr<Link> accept(size_t open_connections);

 private:
  // A connection that has yet to finish its hello.
  struct Candidate {
    std::unique_ptr<Link> link;
    int fd;
    int64_t deadline;
    HelloAnswer hello{};
    bool refused = false;   // A refused candidate is kept until the refusal has arrived.
    bool restless = false;  // The stream would not sleep, so the timer gives it its next turn.
  };
  using Position = std::list<Candidate>::iterator;

  std::unique_ptr<Link> serve(int ready_fd, size_t open_connections);
  std::unique_ptr<Link> take_from(StreamListener* listener, size_t open_connections);
  std::unique_ptr<Link> advance(Position candidate, size_t open_connections);
  bool is_admitted(Candidate* candidate, size_t open_connections);
  void check_room(int fd, size_t open_connections);
  std::unique_ptr<Link> forget(Position candidate) noexcept;
  void drop(Position candidate);
  void pause_listeners(bool paused) noexcept;
  void keep_time();
  void warn(Pieces message);

  const std::vector<StreamListener*> listeners_;
  const AcceptorOptions options_;
  Epoll epoll_;
  Timer timer_;
  std::list<Candidate> candidates_;  // The oldest is first.
  int64_t paused_until_ = Timer::kNever;
  int64_t quiet_until_ = 0;
};

}  // namespace stepwire
