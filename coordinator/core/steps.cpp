#include "coordinator/core/steps.hpp"

#include "coordinator/core/refusals.hpp"
#include "coordinator/core/rules.hpp"

namespace stepwire {
namespace {

constexpr const char* kNoMemoryToMerge =
    "there is not enough memory to merge it, so no row was changed";

}  // namespace

bool Steps::reserve(uint32_t world, size_t tables) noexcept {
  // The history's place is reserved now, so that the session can always end.
  return history.reserve() && members_.reserve(tables) && table_steps_.reserve(tables) &&
         roster.reserve(world);
}

Status Steps::start(Session started, int64_t staleness, std::span<Member* const> others) noexcept {
  const size_t count = 1 + others.size();
  if (!reserve(started.config.world, count)) return STEPWIRE_OUT_OF_MEMORY;
  roster.reset(staleness);
  session = std::move(started);
  session.title = others.empty()
                      ? concat({"table ", in_quotes(own.name)})
                      : concat({"tables ", in_quotes(own.name), " and ", others.size(), " more"});
  members_[0] = &own;
  std::copy(others.begin(), others.end(), &members_[1]);
  member_count_ = count;
  for (Member* table : members()) {
    table->lead = this;
    // Raw ranks take a shard that is ahead as it is, and would not expect it to go back.
    if (session.is_opened()) continue;
    table->repair.take(RepairMove::kConfirm);
    table->repair.now.stamp = 0;
  }
  return STEPWIRE_OK;
}

void Steps::release_members() noexcept {
  for (Member* table : members()) table->lead = nullptr;
  member_count_ = 0;
}

Status Steps::apply(Header header, uint32_t first, uint32_t end) {
  std::string cause;
  std::span<TableStep> tables;
  const uint64_t stamp = session.mode == Mode::kSync ? roster.stamp() : 0;
  Status status = deal(header, first, end, &tables, &cause);
  if (!status) status = write_merged({&own, tables, header, session.mode, stamp, false}, &cause);
  if (status) {
    // A store gives up its undo record as soon as it is asked to reserve another step.
    confirm(session.is_asynchronous() ? INT64_MAX : header.step);
    // The other ranks sent nothing wrong, so they only hear that the session has failed.
    fail(status == STEPWIRE_CONFIG_MISMATCH ? STEPWIRE_SESSION_FAILED : status,
         concat({"step ", header.step, " could not be applied: ", cause}));
  } else if (session.is_asynchronous()) {
    chunks.drop(header.rank);
  } else {
    chunks.clear();
    ++changes_;
  }
  return status;
}

Status Steps::replay(int64_t step, uint32_t rank, uint64_t stamp, std::span<TableStep> tables,
                     std::string* cause) {
  Header header = session.config;
  header.step = step;
  header.rank = rank;
  return write_merged({&own, tables, header, session.mode, stamp, true}, cause);
}

Status Steps::write_merged(MergedStep step, std::string* cause) {
  if (const Status status = merge(step.header.dim, step.tables, cause)) return status;
  step.header.kind = STEPWIRE_SUBMIT;
  step.header.rows = step.tables.empty() ? 0 : step.tables[0].merged.size();
  step.header.chunk = 0;
  step.header.chunks = 1;
  const Status status = sink.apply(sink.context, step, cause);
  for (const TableStep& part : step.tables) {
    if (!status || part.is_written) count(part, step.stamp);
  }
  if (status) return status;
  ++session.committed;
  if (session.is_asynchronous()) roster.set_steps(step.header.rank, step.header.step + 1);
  return STEPWIRE_OK;
}

Status Steps::deal(const Header& header, uint32_t first, uint32_t end, std::span<TableStep>* tables,
                   std::string* cause) noexcept {
  const std::span<TableStep> all(table_steps_.data(), member_count_);
  for (size_t n = 0; n < member_count_; ++n) {
    Member* const table = members_[n];
    const bool may_skip = session.is_opened() && table->can_skip;
    const bool is_undoable = session.mode == Mode::kSync && table->can_undo;
    all[n] = {table, {}, {}, header.learning_rate, 0, may_skip, is_undoable, false};
  }
  const Status status = chunks.deal(first, end, all, cause);
  if (status == STEPWIRE_OUT_OF_MEMORY) *cause = concat({kNoMemoryToMerge});
  const auto has_it_already = [&](const TableStep& step) {
    return session.mode == Mode::kSync && step.table->clock > header.step;
  };
  *tables = {all.begin(), std::remove_if(all.begin(), all.end(), has_it_already)};
  return status;
}

Status Steps::merge(uint32_t lead_dim, std::span<TableStep> tables, std::string* cause) noexcept {
  const auto dim_of = [&](const TableStep& step) {
    return step.table == &own ? lead_dim : step.table->dim;
  };
  Merge::Place next{};
  for (TableStep& step : tables) {
    const size_t floats = Merge::private_floats(step.chunks, dim_of(step));
    step.place = std::exchange(
        next, {next.table + 1, next.first_row + step.rows, next.first_float + floats});
  }
  Merge& merge = workspace->merge;
  const Timed timed(&workspace->threads->profile.merging, next.first_row);
  if (!merge.begin(next)) {
    *cause = concat({kNoMemoryToMerge});
    return STEPWIRE_OUT_OF_MEMORY;
  }
  const auto merge_table = [&](size_t n) {
    TableStep& step = tables[n];
    step.merge_result =
        merge.add(step.chunks, dim_of(step), step.place, &step.merged, workspace->threads);
  };
  constexpr size_t kPieceRows = 2048;
  const auto size = [&](size_t n) { return tables[n].rows; };
  workspace->threads->for_each(tables.size(), kPieceRows, size, merge_table);
  for (const TableStep& step : tables) {
    if (step.merge_result == MergeResult::kMerged) continue;
    *cause =
        concat({in_table(*this, *step.table), "the gradients of key ", step.merged.overflowed_key(),
                " add up to more than float32 can hold, so no row was changed; clip or scale "
                "them"});
    return STEPWIRE_NOT_FINITE;
  }
  return STEPWIRE_OK;
}

void Steps::count(const TableStep& step, uint64_t stamp) noexcept {
  Member& table = *step.table;
  ++table.clock;
  if (step.is_skipped) ++table.skipped;
  table.repair.take(step.is_undoable            ? RepairMove::kUndoableStep
                    : session.is_asynchronous() ? RepairMove::kUnevenStep
                                                : RepairMove::kStep);
  Hashes& hashes = table.repair.now;
  table.repair.undone = hashes;
  hashes.chain(session.config.session ^ stamp);
  if (!session.is_asynchronous())
    hashes.stamp = step.is_undoable ? mix64(stamp ^ mix64(table.clock)) >> 1 | 2 : 0;
  table.repair.step_session = session.config.session;
  table.repair.step_is_skip = step.is_skipped;
}

void Steps::confirm(int64_t step) {
  if (confirm_tables(step)) notify(Observer::Notice::kConfirmed, step);
}

bool Steps::confirm_tables(int64_t step) noexcept {
  bool has_confirmed = false;
  for (Member* table : members()) {
    if (table->clock > step || !table->repair.is_undoable()) continue;
    table->repair.take(RepairMove::kConfirm);
    has_confirmed = true;
  }
  return has_confirmed;
}

void Steps::realign(bool resend) noexcept {
  ++changes_;
  if (session.mode != Mode::kSync) return;
  // A session that has failed must no longer acknowledge a step that has been undone.
  int64_t clock = session.is_live() ? own.clock : std::min(own.clock, session.committed + 1);
  for (const Member* table : members()) clock = std::min(clock, table->clock);
  session.committed = clock - 1;
  if (!session.is_live()) history.set_committed(session.config.session, session.committed);
  if (resend) chunks.clear();
}

void Steps::close_rank(uint32_t rank) {
  if (roster[rank].closed) return;
  if (session.mode == Mode::kSync) confirm_tables(session.committed + 1);
  roster.close(rank);
  if (roster.all_closed()) end();
  notify(Observer::Notice::kRankClosed, rank);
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
  notify(Observer::Notice::kFailed, session.config.session);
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
  notify(Observer::Notice::kAbortedEarly, id);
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

bool Steps::is_paused() const noexcept {
  const auto has_pause = [](const Member* table) { return table->pauses != 0; };
  return is_frozen() || std::any_of(members().begin(), members().end(), has_pause);
}

void Steps::notify(Observer::Notice notice, uint64_t subject) const {
  if (observer.notify) observer.notify(observer.context, notice, subject);
}

}  // namespace stepwire
