#include "coordinator/core/rules.hpp"

namespace stepwire {
namespace {

// A step commits once every rank has sent all of it. RecStore has this rule.
class RawRule : public CommitRule {
 public:
  Status submit(Steps* steps, const Header& header, uint32_t, Chunk* chunk) const override {
    const int64_t committed = steps->session.committed;
    if (header.step <= committed) return STEPWIRE_OK;
    if (header.step > committed + 1 || steps->roster[header.rank].closed)
      return STEPWIRE_OUT_OF_ORDER;
    if (const Status status = steps->chunks.add(header, chunk, steps->members())) return status;
    return commit_complete(steps);
  }

  Status commit_complete(Steps* steps) const override {
    Header header = steps->session.config;
    const uint32_t complete = steps->chunks.complete_ranks();
    if (!complete || complete + excused_ranks(*steps) < header.world || steps->is_paused())
      return STEPWIRE_OK;
    header.step = steps->session.committed + 1;
    header.rank = 0;
    return steps->apply(header, 0, header.world);
  }

  int64_t committed_for(const Steps& steps, uint32_t) const noexcept override {
    return steps.session.committed;
  }

  Status may_pull(const Steps& steps, const Header& header) const noexcept override {
    const int64_t next = steps.session.committed + 1;
    if (header.step <= next) return STEPWIRE_OK;
    const bool has_sent_the_last = header.step == next + 1 && steps.chunks.is_complete(header.rank);
    return has_sent_the_last ? kWait : STEPWIRE_OUT_OF_ORDER;
  }

  bool is_awaited(const Steps& steps, uint32_t rank) const noexcept override {
    return !steps.chunks.is_complete(rank);
  }

 private:
  virtual uint32_t excused_ranks(const Steps&) const noexcept { return 0; }
};

// The rule of a raw session, except that nobody waits for a rank that has closed.
class SyncRule : public RawRule {
  uint32_t excused_ranks(const Steps& steps) const noexcept override {
    return steps.roster.closed_ranks();
  }
};

// Each rank's submit commits alone, as soon as all of it has come.
class AsyncRule : public CommitRule {
 public:
  Status submit(Steps* steps, const Header& header, uint32_t earlier_steps,
                Chunk* chunk) const override {
    Seat& seat = steps->roster[header.rank];
    if (header.step < seat.steps) return STEPWIRE_OK;
    if (header.step - earlier_steps != seat.steps || seat.closed) return STEPWIRE_OUT_OF_ORDER;
    if (!steps->chunks.announced(header.rank)) seat.pending_step = header.step;
    if (seat.pending_step != header.step) return STEPWIRE_CONFLICTING_RETRY;
    if (const Status status = steps->chunks.add(header, chunk, steps->members())) return status;
    return commit_if_complete(steps, header.rank);
  }

  Status commit_complete(Steps* steps) const override {
    for (uint32_t rank = 0; steps->chunks.complete_ranks() && rank < steps->session.config.world;
         ++rank) {
      if (const Status status = commit_if_complete(steps, rank)) return status;
    }
    return STEPWIRE_OK;
  }

  int64_t committed_for(const Steps& steps, uint32_t rank) const noexcept override {
    return rank < steps.session.config.world ? steps.roster[rank].steps - 1
                                             : steps.session.committed;
  }

  Status may_pull(const Steps& steps, const Header& header) const noexcept override {
    return steps.roster.is_too_far_ahead(header.step) ? kWait : STEPWIRE_OK;
  }

  bool is_awaited(const Steps& steps, uint32_t rank) const noexcept override {
    const Roster& roster = steps.roster;
    return roster.has_staleness() && roster[rank].ticket && roster[rank].steps == roster.slowest();
  }

 private:
  static Status commit_if_complete(Steps* steps, uint32_t rank) {
    if (!steps->chunks.is_complete(rank) || steps->is_paused()) return STEPWIRE_OK;
    Header header = steps->session.config;
    header.rank = rank;
    header.step = steps->roster[rank].pending_step;
    return steps->apply(header, rank, rank + 1);
  }
};

}  // namespace

const CommitRule& rule_for(Mode mode) noexcept {
  static constinit RawRule raw;
  static constinit SyncRule sync;
  static constinit AsyncRule async;
  if (mode == Mode::kRaw) return raw;
  if (mode == Mode::kSync) return sync;
  return async;
}

}  // namespace stepwire
