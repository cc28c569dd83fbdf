#include "coordinator/core/refusals.hpp"

#include "coordinator/core/rules.hpp"

namespace stepwire {
namespace {

std::string explain_mismatch(const Steps& steps, const Header& header) noexcept {
  const Session& session = steps.session;
  const Header& config = session.config;
  if (const Steps* const lead = steps.own.lead; lead && lead != &steps) {
    return concat({"it is taken by an opened session on ", lead->session.title,
                   "; close or abort that one first"});
  }
  if (!config.session || (steps.own.dim && header.dim != steps.own.dim)) {
    return concat(
        {"its dim is ", steps.own.dim, ", but rank ", header.rank, " sent dim ", header.dim});
  }
  std::string differences;
  const auto compare = [&](const char* name, auto sent, auto agreed) {
    if (sent == agreed) return;
    differences = concat({differences, differences.empty() ? "" : ", and ", name, " ", sent,
                          " where the session has ", agreed});
  };
  compare("world", header.world, config.world);
  compare("dim", header.dim, config.dim);
  compare("learning_rate", header.learning_rate, config.learning_rate);
  compare("divisor", header.divisor, config.divisor);
  if (header.session == config.session && !differences.empty()) {
    return concat({"rank ", header.rank, " sent ", differences, "; the ranks must agree"});
  }
  if (!session.is_live())
    return concat({"its last session has failed; a submit for step 0 starts ", header.session});
  return concat({"it is taken by ", session.is_opened() ? "opened" : "raw", " session ",
                 config.session, "; close or abort that one first"});
}

}  // namespace

std::string reason_for(const Steps& steps, Status status, const Header& header) noexcept {
  const PastSession* const past = steps.history.find(header.session);
  // An opened session's mismatch of learning rates has failed it, and its cause has the details.
  const bool is_own_fault = status == STEPWIRE_FENCED ||
                            (status == STEPWIRE_CONFIG_MISMATCH && !steps.session.is_opened());
  if (past && past->failed && !is_own_fault) {
    return concat(
        {"the session has failed, because ", past->cause, ". Start a new session to go on"});
  }
  const int64_t committed = rule_for(steps.session.mode).committed_for(steps, header.rank);
  const std::string sender = concat({"rank ", header.rank, "'s step ", header.step});
  switch (status) {
    case STEPWIRE_UNKNOWN_SESSION:
      return concat({"there is no session ", header.session, "; a submit for step 0 starts one"});
    case STEPWIRE_SESSION_ENDED:
      return concat({"session ", header.session, " has ended; start one with a new id"});
    case STEPWIRE_CONFIG_MISMATCH:
      return explain_mismatch(steps, header);
    case STEPWIRE_UNCOMMITTED_CLOSE:
      return concat({"rank ", header.rank, " cannot close at step ", header.step,
                     ", since the last committed step is ", committed,
                     "; wait for the step, or abort"});
    case STEPWIRE_OUT_OF_ORDER:
      return concat({sender, " is out of order: the table takes the whole of step ", committed + 1,
                     " next, from ranks that have not closed"});
    case STEPWIRE_CHUNK_COUNT_CHANGED:
      return concat({sender, " began with ", steps.chunks.announced(header.rank),
                     " chunks and now has ", header.chunks, "; a retry must be cut the same way"});
    case STEPWIRE_CONFLICTING_RETRY:
      return concat({"chunk ", header.chunk, " of ", sender,
                     " differs from the copy already held; a retry must send the same bytes"});
    case STEPWIRE_NOT_FINITE:
      return concat(
          {steps.chunks.refused_table() ? in_table(steps, *steps.chunks.refused_table()) : "",
           sender, " has a NaN or infinite gradient for key ", steps.chunks.refused_key(),
           ", so its chunk was not kept; clip the gradients, or leave that row out"});
    case STEPWIRE_LIMIT_EXCEEDED:
      return concat(
          {sender, " would take the chunks held for one step past ",
           grouped(steps.workspace->held_bytes_max),
           " bytes; use smaller steps or more shards, or raise the server's limit held_bytes"});
    case STEPWIRE_FENCED:
      return concat(
          {"a newer session has taken rank ", header.rank,
           "'s seat, so this one can do no more; check that no two processes use the same rank"});
    case STEPWIRE_BAD_SIZE:
      return concat(
          {"the sections of ", sender, " do not fit the session's tables and their dims"});
    case kSendAgain:
      return concat({"a repair has come before the answer to ", sender, "; send it again"});
    case STEPWIRE_OUT_OF_MEMORY:
      return concat({"there is not enough memory to hold ", sender, "; use smaller steps"});
    default:  // The session has failed, and later ones have pushed its cause out of the history.
      return concat({"the session has failed. Start a new session to go on"});
  }
}

}  // namespace stepwire
