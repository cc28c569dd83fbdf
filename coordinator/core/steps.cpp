#include "coordinator/core/steps.hpp"

#include "coordinator/core/refusals.hpp"
#include "coordinator/core/rules.hpp"

namespace stepwire {

Status Steps::start(Session started, int64_t staleness, std::span<Member* const> others) noexcept {
  const size_t count = 1 + others.size();
  // The history's place is reserved now, so that the session can always end.
  if (!history.reserve() || !members_.reserve(count) || !table_steps_.reserve(count) ||
      !roster.reset(started.config.world, staleness)) {
    return STEPWIRE_OUT_OF_MEMORY;
  }
  session = std::move(started);
  session.title = others.empty()
                      ? concat({"table ", in_quotes(own.name)})
                      : concat({"tables ", in_quotes(own.name), " and ", others.size(), " more"});
  members_[0] = &own;
  std::copy(others.begin(), others.end(), &members_[1]);
  member_count_ = count;
  for (Member* table : members()) {
    table->lead = this;
    // Such ranks take a shard that is ahead as it is, and would not expect it to go back.
    if (session.version == 1) table->undo_session = table->stamp = 0;
  }
  return STEPWIRE_OK;
}

void Steps::release_members() noexcept {
  for (Member* table : members()) table->lead = nullptr;
  member_count_ = 0;
}

Status Steps::apply(Header header, uint32_t first, uint32_t end) {
  std::string cause;
  size_t count = 0;
  Status status = merge(header, first, end, &count, &cause);
  const std::span<TableStep> tables(table_steps_.data(), status ? 0 : count);
  const uint64_t stamp = session.is_repairable() ? roster.stamp() : 0;
  // A store gives up its undo record as soon as it is asked to reserve another step.
  for (const TableStep& step : tables) step.table->undo_session = 0;
  if (!status) {
    header.kind = STEPWIRE_SUBMIT;
    header.rows = count ? tables[0].merged.size() : 0;
    header.chunk = 0;
    header.chunks = 1;
    status = sink.apply(sink.context, {&own, tables, header, session.mode, stamp}, &cause);
  }
  for (const TableStep& step : tables) {
    if (!status || step.is_written)
      count_table(step.table, step.is_skipped, step.is_undoable ? stamp : 0);
  }
  if (status) {
    // The other ranks sent nothing wrong, so they only hear that the session has failed.
    fail(status == STEPWIRE_CONFIG_MISMATCH ? STEPWIRE_SESSION_FAILED : status,
         concat({"step ", header.step, " could not be applied: ", cause}));
    return status;
  }
  if (session.is_asynchronous()) {
    chunks.drop(header.rank);
  } else {
    chunks.clear();
    ++changes_;
  }
  count_step(header.rank, header.step);
  return STEPWIRE_OK;
}

Status Steps::merge(const Header& header, uint32_t first, uint32_t end, size_t* count,
                    std::string* cause) noexcept {
  const std::span<TableStep> tables(table_steps_.data(), member_count_);
  for (size_t n = 0; n < member_count_; ++n) {
    Member* const table = members_[n];
    const bool may_skip = session.version > 1 && table->can_skip;
    const bool is_undoable = session.is_repairable() && table->can_undo;
    tables[n] = {table, {}, {}, header.learning_rate, 0, may_skip, is_undoable, false};
  }
  Status status = chunks.deal(first, end, tables, cause);
  const auto dim_of = [&](const TableStep& step) {
    return step.table == &own ? header.dim : step.table->dim;
  };
  Merge::Place next{};
  for (size_t n = 0; !status && n < member_count_; ++n) {
    // A table that is ahead of its session has this step already.
    if (session.mode == Mode::kSync && tables[n].table->clock > header.step) continue;
    const size_t floats = Merge::private_floats(tables[n].chunks, dim_of(tables[n]));
    tables[n].place = std::exchange(
        next, {next.table + 1, next.first_row + tables[n].rows, next.first_float + floats});
    if (*count != n) tables[*count] = tables[n];
    ++*count;
  }
  Merge& merge = workspace->merge;
  const Timed timed(&workspace->threads->profile.merging, next.first_row);
  if (!status && !merge.begin(next)) status = STEPWIRE_OUT_OF_MEMORY;
  const auto merge_table = [&](size_t n) {
    TableStep& step = tables[n];
    step.merge_result =
        merge.add(step.chunks, dim_of(step), step.place, &step.merged, workspace->threads);
  };
  constexpr size_t kPieceRows = 2048;
  const auto size = [&](size_t n) { return tables[n].rows; };
  if (!status) workspace->threads->for_each(*count, kPieceRows, size, merge_table);
  for (const TableStep& step : tables.first(*count)) {
    if (status || step.merge_result == MergeResult::kMerged) continue;
    status = STEPWIRE_NOT_FINITE;
    *cause =
        concat({in_table(*this, *step.table), "the gradients of key ", step.merged.overflowed_key(),
                " add up to more than float32 can hold, so no row was changed; clip or scale "
                "them"});
  }
  if (status == STEPWIRE_OUT_OF_MEMORY)
    *cause = concat({"there is not enough memory to merge it, so no row was changed"});
  return status;
}

void Steps::count_table(Member* table, bool is_skipped, uint64_t stamp) noexcept {
  ++table->clock;
  table->skipped += is_skipped;
  table->uneven = session.is_asynchronous();
  table->stamp = stamp;
  table->undo_session = stamp ? session.config.session : 0;
  table->undo_is_skip = is_skipped;
  table->frozen = false;  // Only a session that repairs are not for can have made this step.
}

void Steps::count_step(uint32_t rank, int64_t step) noexcept {
  ++session.committed;
  if (session.is_asynchronous()) roster.set_steps(rank, step + 1);
}

void Steps::confirm(int64_t step) noexcept {
  if (!session.is_repairable()) return;
  for (Member* table : members()) {
    if (table->clock <= step) table->undo_session = 0;
  }
}

void Steps::realign(bool resend) noexcept {
  ++changes_;
  if (!session.is_repairable()) return;
  // A session that has failed must no longer acknowledge a step that has been undone.
  int64_t clock = session.is_live() ? own.clock : std::min(own.clock, session.committed + 1);
  for (const Member* table : members()) clock = std::min(clock, table->clock);
  session.committed = clock - 1;
  if (!session.is_live()) history.set_committed(session.config.session, session.committed);
  if (resend) chunks.clear();
}

void Steps::close_rank(uint32_t rank) {
  if (roster[rank].closed) return;
  confirm(session.committed + 1);
  roster.close(rank);
  if (roster.all_closed()) end();
  notify(Observer::Event::kRankClosed, rank);
}

void Steps::end() noexcept {
  history.add({std::exchange(session.config.session, 0), session.committed, false, {}});
  chunks.clear();
  release_members();
  ++changes_;
}

void Steps::drop_chunks(uint32_t rank) noexcept {
  chunks.drop(rank);
  ++changes_;
}

void Steps::fail(Status status, std::string cause) {
  session.failure = status;
  chunks.clear();
  release_members();
  ++changes_;
  history.add({session.config.session, session.committed, true, std::move(cause)});
  notify(Observer::Event::kFailed, session.config.session);
}

Status Steps::abort(uint64_t id, std::string cause) {
  if (!session.is_live()) return fail_in_advance(id, std::move(cause));
  if (id == session.config.session) fail(STEPWIRE_SESSION_FAILED, std::move(cause));
  return STEPWIRE_OK;
}

Status Steps::fail_in_advance(uint64_t id, std::string cause) {
  if (id == session.config.session || history.find(id)) return STEPWIRE_OK;
  if (!history.reserve()) return STEPWIRE_OUT_OF_MEMORY;
  history.add({id, -1, true, std::move(cause)});
  ++changes_;
  notify(Observer::Event::kAbortedEarly, id);
  return STEPWIRE_OK;
}

void Steps::resume() {
  --own.pauses;
  (own.lead ? own.lead : this)->commit_complete();
}

void Steps::commit_complete() {
  ++changes_;
  if (session.is_live()) rule_for(session.mode).commit_complete(this);
}

bool Steps::is_held() const noexcept {
  const auto is_paused = [](const Member* table) { return table->pauses != 0; };
  return is_frozen() || std::any_of(members().begin(), members().end(), is_paused);
}

void Steps::notify(Observer::Event event, uint64_t subject) const {
  if (observer.notify) observer.notify(observer.context, event, subject);
}

}  // namespace stepwire
