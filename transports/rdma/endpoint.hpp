// rdma://HOST:PORT. This part needs no libibverbs, so that without it there is still an error that
// says what to do. The rest is in verbs/.
#pragma once

#include "transports/rdma/ports.hpp"
#include "transports/rpc/endpoint.hpp"

namespace stepwire {

// What follows the question mark in the URL.
struct RdmaOptions {
  // The smallest ring is a page on every machine. The largest fits the 24 bits of a credit.
  static constexpr uint32_t kRingBytesMin = 1 << 16, kRingBytesMax = 1 << 23;
  // A connection pins two rings, so an 8 MiB `ulimit -l` has room for over a dozen clients.
  static constexpr uint32_t kRingBytesDefault = 256 << 10;

  explicit RdmaOptions(const Url& url);
  void check_pkey(const Port& port) const;

  WantedPort wanted;
  uint32_t ring_bytes;
  std::optional<uint32_t> traffic_class, service_level;  // Where one is absent, the peer's is used.
  uint16_t pkey_index;
};

// The host and port are those of the TCP connection that sets each queue pair up.
class RdmaEndpoint : public Endpoint {
 public:
  explicit RdmaEndpoint(std::string_view url);
  std::unique_ptr<StreamListener> listen(const ListenOptions& options) const override;
  std::unique_ptr<Stream> dial(const DialOptions& options) const override;

 private:
  Url url_;
  TcpEndpoint tcp_;
  RdmaOptions options_;
};

// verbs/ defines these four, or else no_verbs.cpp does. Call the others only if the first is empty.
//
// Loads libibverbs, and says why it cannot be used, if it cannot.
std::string why_no_verbs();
// Throws an os_error() only if the list of devices, or a free descriptor, cannot be had.
Hardware survey_hardware();
std::unique_ptr<StreamListener> listen_rdma(std::unique_ptr<StreamListener> tcp,
                                            const RdmaOptions& options);
std::unique_ptr<Stream> dial_rdma(const TcpEndpoint& tcp, const RdmaOptions& options,
                                  int64_t deadline);

}  // namespace stepwire
