#include "transports/rdma/endpoint.hpp"

namespace stepwire {
namespace {

void require_verbs() {
  const std::string why = why_no_verbs();
  if (why.empty()) return;
  throw Error(STEPWIRE_TRANSPORT_UNAVAILABLE,
              {"rdma:// needs libibverbs, both to build and to run (", why,
               "). Install it (apt install libibverbs-dev ibverbs-providers, or dnf install "
               "rdma-core-devel), then build stepwire again with pip install --force-reinstall "
               "--no-cache-dir; or use tcp://"});
}

}  // namespace

RdmaOptions::RdmaOptions(const Url& url)
    : wanted{url.option("device"), url.number("port", 1, 255), url.number("gid_index", 0, 255)},
      ring_bytes(
          url.power_of_two("ring_bytes", kRingBytesMin, kRingBytesMax).value_or(kRingBytesDefault)),
      traffic_class(url.number("traffic_class", 0, 255)),
      service_level(url.number("service_level", 0, 15)),
      pkey_index(url.number("pkey_index", 0, UINT16_MAX).value_or(0)) {}

void RdmaOptions::check_pkey(const Port& port) const {
  if (!port.pkey_count || pkey_index < port.pkey_count) return;
  throw Error(
      STEPWIRE_TRANSPORT_UNAVAILABLE,
      {"pkey_index=", pkey_index, " is past the last partition key of ", port.device, " port ",
       port.number, ", which has ", port.pkey_count, "; choose one from /sys/class/infiniband/",
       port.device, "/ports/", port.number, "/pkeys"});
}

RdmaEndpoint::RdmaEndpoint(std::string_view url)
    : url_(url, "rdma://HOST:PORT, with a port up to 65535 and an IPv6 address in brackets",
           {"device", "port", "gid_index", "ring_bytes", "traffic_class", "service_level",
            "pkey_index"}),
      tcp_(url_),
      options_(url_) {}

std::unique_ptr<StreamListener> RdmaEndpoint::listen(const ListenOptions& options) const {
  require_verbs();
  std::unique_ptr<StreamListener> tcp = tcp_.listen(options);
  // The other options name this machine's hardware, or reach a client in the set-up.
  std::string url = "rdma" + tcp->url.substr(tcp->url.find(':'));
  if (options_.ring_bytes != RdmaOptions::kRingBytesDefault)
    url += concat({"?ring_bytes=", options_.ring_bytes});
  const bool is_private = tcp->is_private;
  std::unique_ptr<StreamListener> listener = listen_rdma(std::move(tcp), options_);
  listener->url = url;
  listener->is_private = is_private;
  return listener;
}

std::unique_ptr<Stream> RdmaEndpoint::dial(const DialOptions& options) const {
  tcp_.check_can_dial();
  require_verbs();
  return dial_rdma(tcp_, options_, options.deadline);
}

}  // namespace stepwire
