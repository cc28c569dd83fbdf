#include "transports/stream/version.hpp"

namespace stepwire {

void check_version(const ShortFrame& first, Side sender) {
  // A refusal shows no version. But only a server from before the magic says `bad_request` here.
  if (first.status && first.status != STEPWIRE_BAD_REQUEST) return;
  const Preamble ours;
  std::string theirs = "1 or 2 (stepwire 0.2.0 or earlier)";
  if (first.body.size() >= sizeof ours && first.body.starts_with({ours.magic, sizeof ours.magic})) {
    uint32_t version;
    std::memcpy(&version, first.body.data() + sizeof ours.magic, sizeof version);
    if (version == ours.version) return;
    theirs = concat({version});
  }
  const std::string own = concat({ours.version, " (stepwire ", stepwire_version(), ")"});
  const bool is_client = sender == Side::kClient;
  throw Error(STEPWIRE_UNSUPPORTED,
              {"the client has frames of version ", is_client ? theirs : own,
               " and the server of version ", is_client ? own : theirs, "; upgrade them together"});
}

}  // namespace stepwire
