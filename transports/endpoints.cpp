#include "transports/endpoints.hpp"

#include "transports/rdma/endpoint.hpp"
#include "transports/rpc/endpoint.hpp"
#include "transports/shm/endpoint.hpp"

namespace stepwire {

std::unique_ptr<Endpoint> find_endpoint(std::string_view url) {
  const std::string scheme = Url::scheme_of(url);
  if (scheme == "shm") return std::make_unique<ShmEndpoint>(url);
  if (scheme == "tcp") return std::make_unique<TcpEndpoint>(url);
  if (scheme == "rdma") return std::make_unique<RdmaEndpoint>(url);
  throw Error(STEPWIRE_BAD_ARGUMENT, {in_quotes(url),
                                      " is not a URL that libstepwire knows; expected shm://NAME, "
                                      "tcp://HOST:PORT or rdma://HOST:PORT. Plug-ins need Python"});
}

}  // namespace stepwire
