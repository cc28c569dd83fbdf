// A whole parameter server on libstepwire, with its own main and its own loop.
//
//     c++ -std=c++17 server.cpp $(stepwire config --cflags --libs) -o server
//     ./server shm://own                 # Or tcp://HOST:PORT, or rdma://HOST:PORT.
//     python train.py shm://own 0 2 &  python train.py shm://own 1 2
//
// Its protocol is its own. A request is an 8-byte operation and a body, and a reply is an 8-byte
// status and a body. server.py is the same server in Python, and train.py is a rank for both.
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <stepwire/stepwire.hpp>

namespace {

enum Operation : uint64_t { kPull = 0, kCommit = 1, kDigest = 2 };

const std::string kTable = "items";
constexpr uint32_t kDim = 16;

struct Peer {
  stepwire::Connection connection;
  uint64_t session = 0;                // The session that this rank is in and has not closed.
  std::optional<int64_t> parked = {};  // The step whose commit this rank's reply waits for.

  // The loop waits for no peer. What the transport cannot take yet goes out in later calls.
  void reply(stepwire::Bytes body, int64_t status = STEPWIRE_OK) {
    connection.send({{&status, sizeof status}, body}, 0);
  }
};

class Server {
 public:
  explicit Server(const char* url) : listener_(url) {
    watch(listener_.fd());
    watch(coordinator_.fd());
    std::printf("listening on %s\n", listener_.url());
    std::fflush(stdout);
  }

  void run_once() {
    epoll_event event;
    if (epoll_wait(epoll_, &event, 1, -1) != 1) return;
    const int fd = event.data.fd;
    if (fd == listener_.fd()) {
      if (auto connection = listener_.accept(0)) {
        const int peer_fd = connection->fd();
        watch(peer_fd);
        peers_.emplace(peer_fd, Peer{std::move(*connection)});
      }
    } else if (fd == coordinator_.fd()) {
      eventfd_t changes;
      eventfd_read(fd, &changes);
      for (auto next = peers_.begin(); next != peers_.end();) serve(next++->first, &Server::unpark);
    } else {
      serve(fd, &Server::answer);
    }
  }

 private:
  void watch(int fd) {
    epoll_event event{EPOLLIN, {}};
    event.data.fd = fd;
    if (epoll_ctl(epoll_, EPOLL_CTL_ADD, fd, &event)) throw std::runtime_error("cannot use epoll");
  }

  // A refusal goes to the peer. A peer that cannot be told is dropped, and its session fails, so
  // that the other ranks do not wait for it.
  void serve(int fd, void (Server::*work)(Peer&)) {
    Peer& peer = peers_.at(fd);
    try {
      try {
        (this->*work)(peer);
      } catch (const stepwire::Error& refusal) {
        if (refusal.status() == STEPWIRE_CLOSED) throw;
        peer.parked.reset();
        peer.reply(std::string_view(refusal.what()), refusal.status());
      }
    } catch (const stepwire::Error&) {
      if (peer.session) coordinator_.fail(kTable, peer.session, "a rank has gone");
      peer.connection.close(0);  // That also takes its descriptor out of the epoll.
      peers_.erase(fd);
    }
  }

  void answer(Peer& peer) {
    const std::optional<std::string_view> request = peer.connection.receive(0);
    if (!request) return;
    uint64_t operation = UINT64_MAX;
    const std::string_view body = request->substr(request->copy((char*)&operation, 8));
    if (operation == kCommit) return commit(peer, body);
    if (operation == kDigest) return peer.reply(table_.digest());
    if (operation != kPull || body.size() % sizeof(uint64_t)) {
      throw stepwire::Error(STEPWIRE_BAD_REQUEST, "expected a pull, a commit or a digest");
    }
    const size_t count = body.size() / sizeof(uint64_t);
    rows_.resize(count * kDim);
    table_.pull(reinterpret_cast<const uint64_t*>(body.data()), count, true, rows_.data());
    peer.reply(rows_);
  }

  void commit(Peer& peer, std::string_view payload) {
    const stepwire_header header = stepwire::unpack(payload).header;
    if (header.dim != kDim) throw stepwire::Error(STEPWIRE_CONFIG_MISMATCH, "the dim must be 16");
    const int64_t committed =
        coordinator_.exchange(kTable, payload, [&](const stepwire_step& step) {
          table_.apply(step.keys, step.header.rows, step.grads, step.header.learning_rate);
        });
    peer.session = header.kind == STEPWIRE_CLOSE ? 0 : header.session;
    const bool is_last_chunk = header.kind == STEPWIRE_SUBMIT && header.chunk + 1 == header.chunks;
    if (is_last_chunk && committed < header.step) {
      peer.parked = header.step;
    } else {
      peer.reply({&committed, sizeof committed});
    }
  }

  void unpark(Peer& peer) {
    if (!peer.parked) return;
    if (const auto committed = coordinator_.wait(kTable, peer.session, *peer.parked, 0)) {
      peer.parked.reset();
      peer.reply({&*committed, sizeof *committed});
    }
  }

  const int epoll_ = epoll_create1(EPOLL_CLOEXEC);
  stepwire::Listener listener_;
  stepwire::Coordinator coordinator_;
  stepwire::Table table_{kTable, stepwire::table_options(kDim, STEPWIRE_ADAM)};
  std::map<int, Peer> peers_;
  std::vector<float> rows_;
};

}  // namespace

int main(int count, char** arguments) {
  try {
    if (count != 2) throw std::runtime_error("give the URL to listen on, such as shm://own");
    for (Server server(arguments[1]);;) server.run_once();
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return 1;
  }
}
