// shm://NAME, for processes of one user on one machine.
#pragma once

#include <sys/un.h>

#include "transports/stream/stream.hpp"
#include "transports/stream/url.hpp"

namespace stepwire {

class ShmEndpoint : public Endpoint {
 public:
  // Two such rings for each of 8 ranks take half of a container's 64 MB.
  static constexpr uint32_t kRingBytesDefault = 2 << 20;

  explicit ShmEndpoint(std::string_view url);
  std::unique_ptr<StreamListener> listen(const ListenOptions& options) const override;
  std::unique_ptr<Stream> dial(const DialOptions& options) const override;

 private:
  Url url_;
  uint32_t ring_bytes_;
  sockaddr_un address_{};
  size_t address_bytes_;
};

}  // namespace stepwire
