#pragma once

#include <optional>

#include "transports/rpc/ip_address.hpp"

namespace stepwire {

// Returns the GUID of the InfiniBand port under the network interface with this address, if any.
std::optional<uint64_t> find_port_guid(const IpAddress& address) noexcept;

}  // namespace stepwire
