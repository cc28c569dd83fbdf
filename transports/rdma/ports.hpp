// Chooses the device, port and GID for a connection, from nothing but the arguments.
#pragma once

#include <optional>
#include <vector>

#include "api/error.hpp"
#include "transports/rpc/ip_address.hpp"

namespace stepwire {

enum class GidKind { kInfiniband, kRoceV1, kRoceV2 };

// An entry of a port's GID table. On RoCE, a GID is an IP address.
struct Gid {
  uint8_t index;
  IpAddress address;
  GidKind kind;

  bool crosses_routers() const noexcept;
  std::string describe() const;
};

struct Port {
  std::string device;
  uint8_t number;
  bool active;
  uint32_t mtu_bytes;
  uint16_t lid;  // The LID is 0 on Ethernet.
  std::vector<Gid> gids;
  bool needs_grh = false;   // Even InfiniBand packets need a global route header on a virtual port.
  uint16_t pkey_count = 0;  // The port has so many partition keys, or 0 if the driver does not say.

  std::string describe() const;
};

// A device that is passed over.
struct UnusableDevice {
  std::string device, why;
  int cause = 0;  // The cause is an errno if the device failed, and 0 if it is of another kind.
  bool has_worked = false;

  std::string describe() const { return device + " " + why; }
  const char* remedy() const noexcept;
};

struct Hardware {
  std::vector<Port> ports;
  std::vector<UnusableDevice> unusable;
};

// The hardware that a URL asks for.
struct WantedPort {
  std::optional<std::string> device;
  std::optional<uint32_t> port, gid_index;
};

// Our own address on the TCP socket of a set-up.
struct OwnAddress {
  IpAddress ip;
  std::optional<uint64_t> guid;  // The InfiniBand port under that address, if any, has this GUID.
};

struct PortChoice {
  Port port;
  Gid gid;
};

// With no address, any port will do. Throws an os_error() if a port that is down might serve later,
// and STEPWIRE_TRANSPORT_UNAVAILABLE if none could.
PortChoice choose_port(const Hardware& hardware, const std::optional<OwnAddress>& own,
                       const WantedPort& wanted);

}  // namespace stepwire
