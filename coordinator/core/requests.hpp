// Judges the requests of a session, by the rules of docs/internals/protocol.md. Each takes a header
// that the codec has checked.
#pragma once

#include "coordinator/core/rules.hpp"

namespace stepwire {

// Takes a payload of a raw session, and never waits. `*committed` is the answer.
Status exchange(Steps* steps, const Header& header, Chunk* chunk, int64_t* committed);

// Who sent a request of an opened session.
struct Sender {
  uint64_t ticket;
  uint64_t connection;     // A later connection has a higher number.
  uint32_t earlier_steps;  // How many steps before its own an asynchronous submit stands for.
};

// Moves a seat to its holder's new connection. True if it did.
bool resume_seat(Steps* steps, const Header& header, Sender sender) noexcept;
// Takes a payload of an opened session. After kWait, poll_commit() gives the answer.
Status commit(Steps* steps, const Header& header, Sender sender, Chunk* chunk, int64_t* committed);
Status poll_commit(const Steps& steps, const Header& header, Sender sender,
                   int64_t* committed) noexcept;
// Whether a pull of an opened session may begin: OK, kWait or a refusal.
Status poll_pull(const Steps& steps, const Header& header, Sender sender) noexcept;

}  // namespace stepwire
