#include "transports/messages/opening.hpp"

namespace stepwire {

AcceptorOptions options_for_messages(std::string token, bool insecure, uint64_t message_bytes) {
  if (message_bytes && (message_bytes < kFrameBytesMin || message_bytes > UINT32_MAX)) {
    throw Error(STEPWIRE_BAD_ARGUMENT,
                {"message_bytes must be from ", grouped(kFrameBytesMin), " to ",
                 grouped(UINT32_MAX), ", not ", grouped(message_bytes)});
  }
  const uint32_t limit = message_bytes ? message_bytes : MessageLink::kMessageBytesDefault;
  return {Service::kMessages, std::move(token), {}, insecure, {{}, limit, limit}};
}

std::unique_ptr<MessageLink> open_connection(std::unique_ptr<Link> link, std::string_view token,
                                             int64_t deadline) {
  const Welcome welcome = say_hello(link.get(), Service::kMessages, token, 0, deadline);
  link->stream->allow_slow_reader();
  return std::make_unique<MessageLink>(std::move(link), welcome.frame_bytes);
}

Error not_accepted(std::string_view url, double seconds) {
  return {STEPWIRE_TIMEOUT,
          {"nobody has connected to ", url, " within ", seconds,
           " s; check the URL and the token that peers dial with"}};
}

Error not_reached(std::string_view url, double seconds, std::string_view last_failure) {
  return {STEPWIRE_UNREACHABLE,
          {"cannot reach ", url, " within ", seconds, " s (", last_failure,
           "); check the URL, and that a listener is accepting there"}};
}

}  // namespace stepwire
