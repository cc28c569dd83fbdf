// A build that has no headers of libibverbs has this file in place of verbs/.
#include "transports/rdma/endpoint.hpp"

namespace stepwire {

std::string why_no_verbs() { return "this stepwire was built without libibverbs 32 or later"; }

Hardware survey_hardware() { return {}; }

std::unique_ptr<StreamListener> listen_rdma(std::unique_ptr<StreamListener>, const RdmaOptions&) {
  throw Error(STEPWIRE_TRANSPORT_UNAVAILABLE, {why_no_verbs()});
}

std::unique_ptr<Stream> dial_rdma(const TcpEndpoint&, const RdmaOptions&, int64_t) {
  throw Error(STEPWIRE_TRANSPORT_UNAVAILABLE, {why_no_verbs()});
}

}  // namespace stepwire
