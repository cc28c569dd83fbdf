// The streams and listeners of rdma://.
#include <cerrno>

#include "api/logger.hpp"
#include "os/clock.hpp"
#include "transports/rdma/verbs/setup.hpp"
#include "transports/stream/ops.hpp"

namespace stepwire {
namespace {

// Fewer bytes are not worth the two system calls that open and close a place.
constexpr size_t kPlaceBytesMin = size_t{128} << 10;

// A stream over a queue pair. On a server, the set-up goes on as the stream is read.
class RdmaStream : public Stream {
 public:
  RdmaStream(std::unique_ptr<Stream> tcp, const RdmaOptions& options)
      : resources_(std::move(tcp)), rings_(resources_.rings), set_up_(&resources_, options) {
    in_memory = can_pin_area = true;
  }
  ~RdmaStream() override { release(); }

  void set_up_as_client(int64_t deadline) {
    while (!set_up_.ask()) {
      if (now_ns() >= deadline)
        throw os_error(ETIMEDOUT, {"the server took the connection but did not set up RDMA"});
      wake(poll_until(fd(), POLLIN, deadline));
    }
    phase_ = Phase::kRunning;
  }

  int fd() const override { return resources_.epoll.fd(); }

  ssize_t read(const iovec* buffers, int count) override {
    return is_running() ? rings_.read(buffers, count) : while_not_running();
  }
  ssize_t write(const iovec* buffers, int count) override {
    return is_running() ? rings_.write(buffers, count) : while_not_running();
  }
  char* reserve(size_t size) override {
    return phase_ == Phase::kRunning ? rings_.reserve(size) : nullptr;
  }
  void publish(size_t size) override { rings_.publish(size); }
  void pin_area(char* base, size_t bytes) override {
    if (phase_ != Phase::kRunning || has_failed_to_pin_) return;
    if (const int cause = rings_.pin_area(base, bytes)) {
      has_failed_to_pin_ = true;
      log_message(STEPWIRE_LOG_WARNING,
                  {"cannot pin ", grouped(bytes), " bytes for the arrays of client.empty (",
                   os_error(cause).message, "), so the newer ones are copied; raise `ulimit -l`"});
    }
  }

  uint64_t open_place(uint64_t owner, char* start, size_t bytes) override {
    uint64_t place = 0;
    if (phase_ != Phase::kRunning || bytes < kPlaceBytesMin) return place;
    const int cause = rings_.places.open(rings_.queue.domain(), owner, start, bytes, &place);
    if (cause && !std::exchange(has_failed_to_open_, true)) {
      log_message(STEPWIRE_LOG_WARNING,
                  {"cannot pin ", grouped(bytes), " bytes for the rows of a pull (",
                   os_error(cause).message, "), so such rows are copied; raise `ulimit -l`"});
    }
    return place;
  }
  bool close_places(uint64_t owner) override { return rings_.close_places(owner); }
  void divert(size_t after, size_t size, uint64_t place, uint64_t offset) override {
    rings_.divert(after, size, place, offset);
  }
  size_t skip(size_t size) override { return phase_ == Phase::kRunning ? rings_.skip(size) : 0; }

  int prepare_sleep(bool writing) override {
    if (phase_ != Phase::kRunning) return phase_ == Phase::kSettingUp ? POLLIN : 0;
    // A process that only dials has no listener to read the device's events.
    resources_.device->read_events_if_due();
    return rings_.prepare_sleep(writing) ? POLLIN : 0;
  }

  void wake(bool signalled) override {
    // If the lifeline has something to say as well, fd() stays readable.
    if (!signalled || phase_ == Phase::kClosed || rings_.queue.take_event() ||
        phase_ != Phase::kRunning)
      return;
    char byte;
    const iovec buffer{&byte, 1};
    if (const ssize_t result = resources_.lifeline.stream->read(&buffer, 1)) {
      device_failure_ = resources_.device->failure();
      rings_.end(result < 0 ? -result : EPROTO);
    }
  }

  std::optional<uid_t> peer_user() override { return resources_.lifeline.stream->peer_user(); }

  std::string explain(int cause) override {
    return device_failure_.empty() ? resources_.explain(cause) : device_failure_;
  }

  // Destroying a queue pair discards what it has yet to send, such as a refusal.
  bool has_delivered() override { return phase_ != Phase::kRunning || rings_.has_delivered(); }

  void close() override {
    if (phase_ == Phase::kRunning && rings_.failed_completion().status != IBV_WC_SUCCESS) {
      resources_.device->read_events();  // An event may be the cause, such as a port going down.
      log_message(STEPWIRE_LOG_WARNING,
                  {"a connection on ", resources_.device->name(), " ended: ", explain(0)});
    }
    release();
  }

 private:
  enum class Phase { kSettingUp, kRunning, kRefused, kClosed };

  bool is_running() {
    if (phase_ == Phase::kSettingUp) answer_or_refuse();
    return phase_ == Phase::kRunning;
  }
  ssize_t while_not_running() const noexcept {
    return phase_ == Phase::kSettingUp ? 0 : -ECONNABORTED;
  }

  void answer_or_refuse() {
    Error failure;
    if (attempt(&failure, [&] { phase_ = set_up_.answer() ? Phase::kRunning : Phase::kSettingUp; }))
      return;
    phase_ = Phase::kRefused;
    const int level =
        failure.status == STEPWIRE_MEMLOCK_LIMIT ? STEPWIRE_LOG_WARNING : STEPWIRE_LOG_INFO;
    log_message(level, {"refused an RDMA connection: ", in_quotes(failure.message)});
    // As a reply to the hello, the refusal is understood by a client that has dialled tcp:// too.
    resources_.lifeline.send_short(kHelloOp, concat({"on the server, ", failure.message}),
                                   failure.status);
  }

  // In this order, a peer that sees the end and dials again finds the pinned memory free.
  void release() {
    phase_ = Phase::kClosed;
    rings_.close();
    if (resources_.device) resources_.device->remove_lifeline(resources_.lifeline.stream->fd());
    resources_.device.reset();
    resources_.devices.reset();
    resources_.epoll.close();
    resources_.lifeline.stream->close();
  }

  RdmaResources resources_;
  RemoteRings& rings_;
  RdmaSetUp set_up_;
  Phase phase_ = Phase::kSettingUp;
  std::string device_failure_;
  bool has_failed_to_pin_ = false, has_failed_to_open_ = false;
};

// Throws if the URL can never work here. A port that is down may yet come up.
void check_hardware(Devices* devices, const std::optional<IpAddress>& own,
                    const RdmaOptions& options) {
  try {
    const Devices::Choice choice = devices->choose(own, options.wanted);
    if (own)
      options.check_pkey(choice.port);  // Otherwise each connection's address chooses the port.
  } catch (const Error& failure) {
    if (!failure.cause) throw;
  }
}

// The listener keeps the devices open between connections, and reads their events.
class RdmaListener : public StreamListener {
 public:
  RdmaListener(std::unique_ptr<StreamListener> tcp, const RdmaOptions& options)
      : tcp_(std::move(tcp)), options_(options), devices_(Devices::shared()) {
    const IpAddress bound = IpAddress::of_socket(tcp_->fd());
    check_hardware(devices_.get(), bound.is_unspecified() ? std::nullopt : std::optional(bound),
                   options);
    epoll_.add(tcp_->fd(), POLLIN);
    epoll_.add(devices_->events_fd(), POLLIN);
  }

  int fd() const override { return epoll_.fd(); }

  std::unique_ptr<Stream> accept() override {
    devices_->read_events();
    std::unique_ptr<Stream> lifeline = tcp_->accept();
    return lifeline ? std::make_unique<RdmaStream>(std::move(lifeline), options_) : nullptr;
  }

 private:
  const std::unique_ptr<StreamListener> tcp_;
  const RdmaOptions options_;
  const std::shared_ptr<Devices> devices_;
  Epoll epoll_;
};

}  // namespace

Hardware survey_hardware() {
  // The question also loads libibverbs, which this may be the first call to need.
  return why_no_verbs().empty() ? Devices::shared()->survey() : Hardware{};
}

std::unique_ptr<StreamListener> listen_rdma(std::unique_ptr<StreamListener> tcp,
                                            const RdmaOptions& options) {
  return std::make_unique<RdmaListener>(std::move(tcp), options);
}

std::unique_ptr<Stream> dial_rdma(const TcpEndpoint& tcp, const RdmaOptions& options,
                                  int64_t deadline) {
  std::unique_ptr<Stream> lifeline;
  try {
    lifeline = tcp.dial({deadline});
  } catch (const Error&) {
    // Without the hardware, there is no point in waiting for a server.
    check_hardware(Devices::shared().get(), std::nullopt, options);
    throw;
  }
  auto stream = std::make_unique<RdmaStream>(std::move(lifeline), options);
  stream->set_up_as_client(deadline);
  return stream;
}

}  // namespace stepwire
