#pragma once

#include "transports/rdma/endpoint.hpp"
#include "transports/rdma/verbs/devices.hpp"
#include "transports/rdma/verbs/remote_rings.hpp"
#include "transports/stream/json.hpp"
#include "transports/stream/link.hpp"

namespace stepwire {

// What a connection over RDMA is made of. The order of the fields is the order of their lifetimes.
struct RdmaResources {
  explicit RdmaResources(std::unique_ptr<Stream> tcp);

  // Says why the rings ended.
  std::string explain(int cause) const;

  // The TCP connection stays open, because an idle queue pair never learns that its peer has died.
  Link lifeline;
  Epoll epoll;  // It joins the lifeline and the completion channel.
  std::shared_ptr<Devices> devices;
  std::shared_ptr<Device> device;
  RemoteRings rings;
};

// One side of the conversation over TCP that joins two queue pairs. docs/internals/protocol.md
// describes it.
//
// The server pins nothing until a write has reached it over RDMA, which a peer with only TCP cannot
// bring about.
class RdmaSetUp {
 public:
  RdmaSetUp(RdmaResources* resources, RdmaOptions options) noexcept
      : resources_(*resources), options_(std::move(options)) {}

  // These return true once the rings can be used. Until then, call again when the epoll is
  // readable.
  bool ask();
  bool answer();

 private:
  enum class Stage { kStart, kAwaitOffer, kAwaitRing, kAwaitKnock };

  struct Offer {
    Path path;  // Its traffic class and service level are the two fields below.
    uint32_t ring_bytes;
    std::optional<bool> grh;  // Release 0.1.0 sends none of these three.
    std::optional<uint32_t> traffic_class, service_level;
  };

  static Offer read_offer(const JsonObject& message);
  std::optional<std::string> receive(uint16_t expected_op);
  void open();
  void send_offer();
  void connect(const Offer& theirs);
  void pin_and_send_ring();
  bool receive_ring();
  bool has_heard();
  void check(int cause, const char* action, const std::string& detail = {}) const;

  RdmaResources& resources_;
  const RdmaOptions options_;
  Stage stage_ = Stage::kStart;
  Offer ours_{};
  uint32_t ring_bytes_ = options_.ring_bytes;  // In the end it is the smaller of the two sides'.
  std::string place_;                          // The device and GID, for messages.
};

}  // namespace stepwire
