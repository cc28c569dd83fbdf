#include "transports/hello/acceptor.hpp"

#include <sys/resource.h>

#include <algorithm>

#include "api/logger.hpp"
#include "os/clock.hpp"

namespace stepwire {
namespace {

// Spare descriptors are for the host's own files, and for telling the next peer why it is refused.
constexpr rlim_t kSpareDescriptors = 32;
constexpr size_t kCandidatesWhenShortMax = 4;
// With no descriptor left, a listener stays readable, and would be tried without a break.
constexpr int64_t kListenerPauseNs = 100 * kMillisecondNs;
constexpr int64_t kNsBetweenWarnings = 10 * kSecondNs;
// A stream gets so many tries in a row before the others have their turn.
constexpr int kTriesInTurn = 8;

rlim_t descriptors_max() noexcept {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

// A new descriptor takes the lowest free number, so all those below it were in use.
bool is_spare(int fd) noexcept {
  const rlim_t most = descriptors_max();
  return static_cast<rlim_t>(fd) >= most - std::min(kSpareDescriptors, most / 4);
}

}  // namespace

Acceptor::Acceptor(std::vector<StreamListener*> listeners, AcceptorOptions options)
    : listeners_(std::move(listeners)), options_(std::move(options)) {
  epoll_.add(timer_.fd(), POLLIN);
  for (const StreamListener* listener : listeners_) epoll_.add(listener->fd(), POLLIN);
}

Acceptor::~Acceptor() {
  while (!candidates_.empty()) drop(candidates_.begin());
}

std::unique_ptr<Link> Acceptor::accept(size_t open_connections) {
  int ready[Epoll::kReadyMax];
  const int count = epoll_.take_ready(ready);
  std::unique_ptr<Link> admitted;
  // The descriptors that are passed over stay ready, so they come up again in the next call.
  for (int i = 0; i < count && !admitted; ++i) admitted = serve(ready[i], open_connections);
  keep_time();
  return admitted;
}

std::unique_ptr<Link> Acceptor::serve(int ready_fd, size_t open_connections) {
  for (StreamListener* listener : listeners_) {
    if (listener->fd() == ready_fd) return take_from(listener, open_connections);
  }
  for (Position next = candidates_.begin(); next != candidates_.end();) {
    const Position candidate = next++;
    if (candidate->fd != ready_fd && !(ready_fd == timer_.fd() && candidate->restless)) continue;
    candidate->link->stream->wake(true);
    if (auto admitted = advance(candidate, open_connections)) return admitted;
  }
  return nullptr;
}

std::unique_ptr<Link> Acceptor::take_from(StreamListener* listener, size_t open_connections) {
  std::unique_ptr<Stream> stream;
  Error failure;
  bool is_candidate = false;
  const bool succeeded = attempt(&failure, [&] {
    if (!(stream = listener->accept())) return;
    const int fd = stream->fd();
    if (is_spare(fd) && candidates_.size() >= kCandidatesWhenShortMax) {
      // Strangers may hold the descriptors. A real client dials again, and gets one of theirs.
      return drop(candidates_.begin());
    }
    epoll_.add(fd, POLLIN);
    candidates_.push_back(
        {std::make_unique<Link>(std::move(stream)), fd, deadline_after(options_.hello_seconds)});
    is_candidate = true;
  });
  if (stream) stream->close();
  if (!succeeded) {
    warn({"cannot accept on ", listener->url, ": ", failure.message, "; check ulimit -n"});
    pause_listeners(true);
  }
  return is_candidate ? advance(--candidates_.end(), open_connections) : nullptr;
}

std::unique_ptr<Link> Acceptor::advance(Position candidate, size_t open_connections) {
  Link& link = *candidate->link;
  for (int tries = 0; tries < kTriesInTurn; ++tries) {
    if (!candidate->refused && is_admitted(&*candidate, open_connections)) return forget(candidate);
    if (candidate->refused && link.stream->has_delivered()) {
      drop(candidate);
      return nullptr;
    }
    const int events = candidate->refused ? POLLIN : link.prepare_sleep();
    candidate->restless = !events;
    if (events) {
      epoll_.modify(candidate->fd, events);
      break;
    }
  }
  return nullptr;
}

bool Acceptor::is_admitted(Candidate* candidate, size_t open_connections) {
  Link* const link = candidate->link.get();
  Error failure;
  bool admitted = false;
  candidate->refused = !attempt(&failure, [&] {
    if (!candidate->hello.advance(link, options_.service, options_.token, options_.read_token))
      return;
    // Room comes first, because asking for the peer's user takes a descriptor.
    check_room(candidate->fd, open_connections);
    if (options_.token.empty() && !options_.insecure) check_is_own_user(link->stream.get());
    candidate->hello.welcome(link, options_.welcome);
    admitted = true;
  });
  if (candidate->refused) {
    if (!failure.cause) candidate->hello.refuse(link, failure);
    // The message can be the peer's own text.
    log_message(STEPWIRE_LOG_INFO, {"refused a connection: ", in_quotes(failure.message)});
  }
  return admitted;
}

void Acceptor::check_room(int fd, size_t open_connections) {
  const bool is_full = open_connections >= options_.connections;
  if (!is_full && !is_spare(fd)) return;
  const Error full(STEPWIRE_LIMIT_EXCEEDED,
                   {"the server has ", grouped(open_connections), " clients, and its limit ",
                    is_full ? "connections" : "on descriptors (ulimit -n)", " is ",
                    grouped(is_full ? options_.connections : descriptors_max()),
                    "; close those that are not in use, or raise that limit"});
  warn({"refused a client: ", full.message});
  throw full;
}

std::unique_ptr<Link> Acceptor::forget(Position candidate) noexcept {
  epoll_.remove(candidate->fd);
  std::unique_ptr<Link> link = std::move(candidate->link);
  candidates_.erase(candidate);
  return link;
}

void Acceptor::drop(Position candidate) { forget(candidate)->stream->close(); }

void Acceptor::pause_listeners(bool paused) noexcept {
  paused_until_ = paused ? now_ns() + kListenerPauseNs : Timer::kNever;
  for (const StreamListener* listener : listeners_)
    epoll_.modify(listener->fd(), paused ? 0 : POLLIN);
}

// Drops the candidates that are overdue or too many, and sets the timer for what is due next.
void Acceptor::keep_time() {
  const int64_t now = now_ns();
  while (candidates_.size() > options_.hellos ||
         (!candidates_.empty() && candidates_.front().deadline <= now)) {
    drop(candidates_.begin());
  }
  if (paused_until_ <= now) pause_listeners(false);
  int64_t due = paused_until_;
  for (const Candidate& each : candidates_) due = std::min(due, each.restless ? 0 : each.deadline);
  timer_.set(due);
}

void Acceptor::warn(Pieces message) {
  if (now_ns() < quiet_until_) return;
  quiet_until_ = now_ns() + kNsBetweenWarnings;
  log_message(STEPWIRE_LOG_WARNING, message);
}

}  // namespace stepwire
