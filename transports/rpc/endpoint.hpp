// tcp://HOST:PORT, the RPC transport. rdma:// is set up over it too.
#pragma once

#include "transports/stream/sockets.hpp"
#include "transports/stream/url.hpp"

namespace stepwire {

class TcpEndpoint : public Endpoint {
 public:
  explicit TcpEndpoint(std::string_view url);
  // Takes the host and port from the URL of a transport that runs over TCP.
  explicit TcpEndpoint(Url url);

  std::unique_ptr<StreamListener> listen(const ListenOptions& options) const override;
  std::unique_ptr<Stream> dial(const DialOptions& options) const override;
  // Throws for port 0, which only a listener can use.
  void check_can_dial() const;

 private:
  Url url_;
  std::string host_;
  uint16_t port_;
};

}  // namespace stepwire
