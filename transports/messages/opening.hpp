// How the two ends of a connection for messages come about, in C and in Python alike.
#pragma once

#include "transports/hello/acceptor.hpp"
#include "transports/messages/message_link.hpp"

namespace stepwire {

// Returns the options for the acceptor of messages. A `message_bytes` of 0 is the default.
AcceptorOptions options_for_messages(std::string token, bool insecure, uint64_t message_bytes);

// Says hello on a link that has been dialled. Throws an os_error() where trying again may help.
std::unique_ptr<MessageLink> open_connection(std::unique_ptr<Link> link, std::string_view token,
                                             int64_t deadline);

Error not_accepted(std::string_view url, double seconds);
Error not_reached(std::string_view url, double seconds, std::string_view last_failure);

}  // namespace stepwire
