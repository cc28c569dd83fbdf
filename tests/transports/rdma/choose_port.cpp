// Gives test_ports.py the library's choose_port(), on hardware that the test describes.
#include <arpa/inet.h>

#include <cstring>

#include "transports/rdma/ports.hpp"

using namespace stepwire;

namespace {

Hardware hardware;

IpAddress address_of(const char* text) {
  IpAddress address{};
  inet_pton(AF_INET6, (std::strchr(text, ':') ? text : concat({"::ffff:", text})).c_str(),
            &address);
  return address;
}

}  // namespace

extern "C" {

void add_port(const char* device, int number, int active, int lid) {
  hardware.ports.push_back({device, uint8_t(number), active != 0, 4096, uint16_t(lid), {}});
}

// It goes to the port that was added last. Returns whether it crosses routers.
int add_gid(int index, const char* address, int kind) {
  return hardware.ports.back()
      .gids.emplace_back(Gid{uint8_t(index), address_of(address), GidKind(kind)})
      .crosses_routers();
}

void add_failed_device(const char* device, int has_worked) {
  hardware.unusable.push_back({device, "cannot be queried", EIO, has_worked != 0});
}

// Null or -1 leaves an argument out. It writes the choice or the failure, and forgets the hardware.
int choose(const char* host, const char* guid, const char* device, int port, int gid_index,
           char* out) {
  std::optional<OwnAddress> own;
  if (host) own = {address_of(host), {}};
  if (guid) std::memcpy(&own->guid.emplace(), guid, 8);
  WantedPort wanted;
  if (device) wanted.device = device;
  if (port >= 0) wanted.port = port;
  if (gid_index >= 0) wanted.gid_index = gid_index;
  Error outcome;
  attempt(&outcome, [&] {
    const PortChoice choice = choose_port(hardware, own, wanted);
    outcome.message = concat({choice.port.device, " ", choice.gid.index});
  });
  std::strcpy(out, outcome.message.c_str());
  hardware = {};
  return outcome.status;
}
}
