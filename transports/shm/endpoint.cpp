#include "transports/shm/endpoint.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

#include "os/random.hpp"
#include "transports/shm/stream.hpp"

namespace stepwire {
namespace {

constexpr size_t kShmNameBytesMax = 80;
constexpr std::string_view kShmNameCharacters =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";

void check_same_user(const Descriptor& connected) {
  const uid_t user = unix_peer_user(connected.get());
  if (user == geteuid()) return;
  throw os_error(EACCES, {"the peer runs as user ", user, ", and shm:// is for one user"});
}

class ShmListener : public SocketListener {
 public:
  ShmListener(Descriptor listening, bool catch_sigbus) noexcept
      : SocketListener(std::move(listening)), catch_sigbus_(catch_sigbus) {}

 private:
  std::unique_ptr<Stream> wrap(Descriptor accepted) override {
    check_same_user(accepted);
    return std::make_unique<ShmStream>(std::move(accepted), catch_sigbus_);
  }

  const bool catch_sigbus_;
};

// The object loses its name at once, so that no crash can leak it.
Descriptor unnamed_shared_memory() {
  const std::string name = concat({"/stepwire-", in_hex(random_bytes(16))});
  Descriptor memory(shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600));
  shm_unlink(name.c_str());
  return memory;
}

}  // namespace

ShmEndpoint::ShmEndpoint(std::string_view url)
    : url_(url,
           "shm://NAME, with up to 80 letters, digits, dots, dashes and underscores in the name",
           {"ring_bytes"}) {
  const std::string& name = url_.authority();
  if (name.size() > kShmNameBytesMax || name.find_first_not_of(kShmNameCharacters) != name.npos) {
    throw url_.malformed();
  }
  ring_bytes_ = url_.power_of_two("ring_bytes", ShmStream::kRingBytesMin, ShmStream::kRingBytesMax)
                    .value_or(kRingBytesDefault);
  // An address that starts with a NUL is abstract: being no file, it goes with the process.
  address_.sun_family = AF_UNIX;
  address_bytes_ = offsetof(sockaddr_un, sun_path) + 1 +
                   concat({"stepwire/", geteuid(), "/", name})
                       .copy(address_.sun_path + 1, sizeof address_.sun_path - 1);
}

std::unique_ptr<StreamListener> ShmEndpoint::listen(const ListenOptions& options) const {
  Descriptor socket;
  try {
    socket = new_socket(AF_UNIX);
    checked(bind(socket.get(), reinterpret_cast<const sockaddr*>(&address_), address_bytes_));
    checked(::listen(socket.get(), SOMAXCONN));
  } catch (const Error& cause) {
    throw cannot_listen(url_.text(), cause, "choose another name");
  }
  auto listener = std::make_unique<ShmListener>(std::move(socket), options.catch_sigbus);
  listener->url = url_.text();
  listener->is_private = true;
  return listener;
}

std::unique_ptr<Stream> ShmEndpoint::dial(const DialOptions& options) const {
  Descriptor socket = new_socket(AF_UNIX), made;
  if (connect(socket.get(), reinterpret_cast<const sockaddr*>(&address_), address_bytes_)) {
    if (errno == ECONNREFUSED) throw os_error(errno, {"this user has no such server here"});
    if (errno == EAGAIN) throw os_error(errno, {"too many others are waiting to be accepted"});
    throw os_error(errno);
  }
  check_same_user(socket);
  const size_t bytes = ShmStream::segment_bytes(ring_bytes_);
  try {
    if (options.segment < 0) made = unnamed_shared_memory();
    // Unless the pages are reserved now, a full /dev/shm would be a SIGBUS later.
    if (const int cause = reserve_pages(made ? made.get() : options.segment, bytes))
      throw os_error(cause);
  } catch (const Error& cause) {
    throw Error(STEPWIRE_SHM_FULL,
                {"cannot reserve ", grouped(bytes), " bytes in /dev/shm for ", url_.text(), " (",
                 cause.message, "); enlarge it (docker run --shm-size), add ?ring_bytes=",
                 ShmStream::kRingBytesMin, " to the URL, or use tcp://"});
  }
  auto stream = std::make_unique<ShmStream>(std::move(socket), false);
  stream->send_segment(made ? made.get() : options.segment);
  return stream;
}

}  // namespace stepwire
