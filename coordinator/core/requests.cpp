#include "coordinator/core/requests.hpp"

#include "coordinator/core/refusals.hpp"

namespace stepwire {
namespace {

Status answer_for_past(const PastSession& past, uint32_t kind, int64_t* committed) noexcept {
  if (past.failed) return STEPWIRE_SESSION_FAILED;
  *committed = past.committed;
  return kind == STEPWIRE_QUERY || kind == STEPWIRE_CLOSE ? STEPWIRE_OK : STEPWIRE_SESSION_ENDED;
}

Status abort_by_rank(Steps* steps, const Header& header) {
  const Status status = steps->abort(header.session, concat({"rank ", header.rank, " aborted it"}));
  return status ? status : STEPWIRE_SESSION_FAILED;
}

// Starts the raw session of a payload whose id is new to the table, if it may.
Status start_raw(Steps* steps, const Header& header, const Chunk& chunk) {
  const Session& last = steps->session;
  if (steps->own.lead && steps->own.lead != steps) return STEPWIRE_CONFIG_MISMATCH;
  if (!last.is_live() && header.kind == STEPWIRE_ABORT) return abort_by_rank(steps, header);
  if (last.is_live() || header.kind != STEPWIRE_SUBMIT || header.step != 0) {
    return last.config.session ? STEPWIRE_CONFIG_MISMATCH : STEPWIRE_UNKNOWN_SESSION;
  }
  if (steps->own.dim && header.dim != steps->own.dim) return STEPWIRE_CONFIG_MISMATCH;
  // A chunk that will be refused starts nothing.
  if (const Status status = steps->chunks.check(header, chunk, {})) return status;
  Session started;
  started.config = header;
  if (const Status status = steps->start(std::move(started), Roster::kUnbounded)) return status;
  steps->notify(Observer::Notice::kStarted, header.session);
  return STEPWIRE_OK;
}

bool has_same_shape(const Header& header, const Header& config) noexcept {
  return header.world == config.world && header.dim == config.dim &&
         header.divisor == config.divisor;
}

// Whether the chunk's sections are for the session's tables, and their gradients fill it.
bool fits(const Steps& steps, const Chunk& chunk) noexcept {
  const std::span<Member* const> tables = steps.members();
  if (chunk.directory->count > tables.size()) return false;
  const uint64_t* place = chunk.directory->places;
  if (place && (!chunk.area || steps.session.is_narrow)) return false;
  uint64_t total = 0;
  for (const Section& section : std::span(chunk.directory->sections, chunk.directory->count)) {
    if (section.table >= tables.size()) return false;
    const Member& table = *tables[section.table];
    const uint64_t bytes =
        uint64_t{section.rows} * table.dim * (steps.session.narrows(table) ? 2 : 4);
    if (place && !chunk.area->at(*place++, bytes)) return false;
    total += bytes;
  }
  return place || total == chunk.directory->bytes_after_keys;
}

// Gives a chunk that fits a payload in float32 in place of its own, and `wide` as its directory.
Status widen(const Steps& steps, Chunk* chunk, Directory* wide) noexcept {
  const Directory& given = *chunk->directory;
  const std::span sections(given.sections, given.count);
  const auto floats = [&](const Section& section) {
    return size_t{section.rows} * steps.members()[section.table]->dim;
  };
  const char* from = reinterpret_cast<const char*>(given.keys + given.rows);
  const size_t before = from - chunk->payload->bytes();
  size_t size = before;
  for (const Section& section : sections) size += floats(section) * sizeof(float);
  Buffer* const payload = steps.workspace->pool.take(size);
  if (!payload) return STEPWIRE_OUT_OF_MEMORY;
  std::memcpy(payload->bytes(), chunk->payload->bytes(), before);
  for (float* to = reinterpret_cast<float*>(payload->bytes() + before);
       const Section& section : sections) {
    const bool is_narrow = steps.session.narrows(*steps.members()[section.table]);
    if (is_narrow) {
      kernels().widen(from, floats(section), to);
    } else {
      std::memcpy(to, from, floats(section) * sizeof(float));
    }
    from += floats(section) * (is_narrow ? 2 : 4);
    to += floats(section);
  }
  steps.workspace->pool.give(std::exchange(chunk->payload, payload));
  chunk->directory = wide;
  return stepwire_decode_directory(payload->bytes() + kHeaderBytes, size - kHeaderBytes, wide,
                                   nullptr);
}

// OK if the sender has its seat in the live session.
Status identify(const Steps& steps, const Header& header, Sender sender) noexcept {
  const Session& session = steps.session;
  if (header.session != session.config.session) {
    const PastSession* const past = steps.history.find(header.session);
    if (!past) return STEPWIRE_UNKNOWN_SESSION;
    return past->failed ? STEPWIRE_SESSION_FAILED : STEPWIRE_SESSION_ENDED;
  }
  if (!session.is_opened() || !has_same_shape(header, session.config))
    return STEPWIRE_CONFIG_MISMATCH;
  const Seat& seat = steps.roster[header.rank];
  if (!sender.ticket || sender.ticket != seat.ticket || sender.connection < seat.connection)
    return STEPWIRE_FENCED;
  return session.is_live() ? STEPWIRE_OK : STEPWIRE_SESSION_FAILED;
}

}  // namespace

Status exchange(Steps* steps, const Header& header, Chunk* chunk, int64_t* committed) {
  const Session& session = steps->session;
  if (header.session != session.config.session) {
    if (const PastSession* past = steps->history.find(header.session))
      return answer_for_past(*past, header.kind, committed);
    if (const Status status = start_raw(steps, header, *chunk)) return status;
  }
  if (session.is_opened() || !has_same_shape(header, session.config) ||
      header.learning_rate != session.config.learning_rate) {
    return STEPWIRE_CONFIG_MISMATCH;
  }
  if (!session.is_live()) return STEPWIRE_SESSION_FAILED;
  if (header.kind == STEPWIRE_ABORT) return abort_by_rank(steps, header);

  Status status = STEPWIRE_OK;
  if (header.kind == STEPWIRE_SUBMIT) {
    status = rule_for(Mode::kRaw).submit(steps, header, 0, chunk);
  } else if (header.kind == STEPWIRE_CLOSE) {
    if (header.step > session.committed) return STEPWIRE_UNCOMMITTED_CLOSE;
    steps->close_rank(header.rank);
  }
  *committed = session.committed;
  return status;
}

bool resume_seat(Steps* steps, const Header& header, Sender sender) noexcept {
  if (identify(*steps, header, sender)) return false;
  Seat& seat = steps->roster[header.rank];
  if (seat.connected && seat.connection == sender.connection) return false;
  steps->drop_chunks(header.rank);
  seat.connected = true;
  seat.connection = sender.connection;
  return true;
}

Status commit(Steps* steps, const Header& header, Sender sender, Chunk* chunk, int64_t* committed) {
  if (identify(*steps, header, sender)) return poll_commit(*steps, header, sender, committed);
  const CommitRule& rule = rule_for(steps->session.mode);
  if (header.kind == STEPWIRE_SUBMIT) {
    const bool begins_step = steps->session.mode == Mode::kSync && steps->chunks.empty();
    Directory wide;
    Status status = fits(*steps, *chunk) ? STEPWIRE_OK : STEPWIRE_BAD_SIZE;
    if (!status && steps->session.is_narrow) status = widen(*steps, chunk, &wide);
    if (!status) status = rule.submit(steps, header, sender.earlier_steps, chunk);
    // A rank sends a step only once every shard has the one before. If this chunk has completed
    // its step, nothing is left to confirm, so the journal gets no second record.
    if (begins_step) steps->confirm(header.step);
    // If the session went on, the rank's next batch would be taken for a repeat of this one.
    if (status && steps->session.is_live()) {
      steps->fail(STEPWIRE_SESSION_FAILED,
                  concat({"a submit was refused: ", reason_for(*steps, status, header)}));
    }
    if (status || header.chunk + 1 < header.chunks) return status;
  } else if (header.kind == STEPWIRE_CLOSE) {
    if (header.step > rule.committed_for(*steps, header.rank) + 1)
      return STEPWIRE_UNCOMMITTED_CLOSE;
    if (steps->chunks.announced(header.rank)) steps->drop_chunks(header.rank);
    steps->close_rank(header.rank);
    // The step in flight may have been waiting for this rank alone.
    if (steps->session.is_live()) rule.commit_complete(steps);
  } else if (header.kind == STEPWIRE_ABORT) {
    abort_by_rank(steps, header);
  }
  return poll_commit(*steps, header, sender, committed);
}

Status poll_commit(const Steps& steps, const Header& header, Sender sender,
                   int64_t* committed) noexcept {
  const Session& session = steps.session;
  const Status status = identify(steps, header, sender);
  *committed = rule_for(session.mode).committed_for(steps, header.rank);
  if (status == STEPWIRE_SESSION_ENDED)
    return answer_for_past(*steps.history.find(header.session), header.kind, committed);
  if (status == STEPWIRE_SESSION_FAILED && header.session == session.config.session &&
      header.kind == STEPWIRE_SUBMIT) {
    // Every rank of a step that failed hears why. One that was applied can only go by a repair.
    if (header.step > *committed) return session.failure;
    return steps.is_frozen() ? STEPWIRE_SESSION_FAILED : STEPWIRE_OK;
  }
  if (status) return status;
  // The step may be about to be undone, so even a repeat is not acknowledged.
  if (header.kind == STEPWIRE_SUBMIT && steps.is_frozen()) return kSendAgain;
  if (header.kind == STEPWIRE_SUBMIT && header.step > *committed) {
    if (steps.chunks.is_complete(header.rank)) return kWait;
    return session.mode == Mode::kSync ? kSendAgain : STEPWIRE_OUT_OF_ORDER;
  }
  // A rank that closed at once could open its next session before the others had joined this one.
  if (header.kind == STEPWIRE_CLOSE && !steps.roster.all_taken() && !session.is_asynchronous())
    return kWait;
  if (header.kind == STEPWIRE_QUERY && steps.roster.has_staleness()) {
    *committed = steps.roster.slowest() - 1;
    if (steps.roster.is_too_far_ahead(header.step)) return kWait;
  }
  return STEPWIRE_OK;
}

Status poll_pull(const Steps& steps, const Header& header, Sender sender) noexcept {
  const Status status = identify(steps, header, sender);
  return status ? status : rule_for(steps.session.mode).may_pull(steps, header);
}

}  // namespace stepwire
