#pragma once

#include "transports/rdma/endpoint.hpp"
#include "transports/rdma/verbs/devices.hpp"
#include "transports/rdma/verbs/remote_rings.hpp"
#include "transports/stream/version.hpp"

namespace stepwire {

// What a connection over RDMA is made of. The order of the fields is the order of their lifetimes.
struct RdmaResources {
  explicit RdmaResources(std::unique_ptr<Stream> tcp);

  // Says why the rings ended.
  std::string explain(int cause) const;

  // The TCP connection stays open, because an idle queue pair never learns that its peer has died.
  Link lifeline;
  Epoll epoll;  // The epoll joins the lifeline and the completion channel.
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

  // Both return true once the rings can be used. Until then, call again when the epoll is readable.
  bool ask();
  bool answer();

 private:
  enum class Stage { kStart, kAwaitOffer, kAwaitRing, kAwaitKnock };

  // A side that has no traffic class or service level of its own offers this value.
  static constexpr uint16_t kUnset = UINT16_MAX;

  struct Offer {
    Preamble preamble;
    uint32_t qp, psn, mtu, ring_bytes;
    uint8_t gid[16];
    uint16_t lid, grh, traffic_class, service_level;
  };
  struct [[gnu::packed]] RingAddress {
    uint64_t address;
    uint32_t rkey;
  };
  static_assert(sizeof(Offer) == 52 && sizeof(RingAddress) == 12);

  std::optional<ShortFrame> receive(uint16_t expected_op);
  std::optional<Offer> receive_offer(Side sender);
  void open();
  void connect(const Offer& theirs);
  void pin_and_send_ring();
  bool receive_ring();
  bool has_heard();
  void check(int cause, const char* action, const std::string& detail = {}) const;

  RdmaResources& resources_;
  const RdmaOptions options_;
  Stage stage_ = Stage::kStart;
  Offer ours_{};
  uint32_t ring_bytes_ = options_.ring_bytes;  // connect() takes the smaller of the two sides'.
  std::string place_;                          // Messages name the device and GID by this.
};

}  // namespace stepwire
