#pragma once

#include "transports/stream/stream.hpp"

namespace stepwire {

// Checks a URL of shm://, tcp:// or rdma://, without using the network.
std::unique_ptr<Endpoint> find_endpoint(std::string_view url);

}  // namespace stepwire
