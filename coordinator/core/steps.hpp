// A table, the session that it leads, and what happens to them. A session on several tables is kept
// by the first of them, its lead. There is no I/O, time or thread here. requests.hpp judges
// payloads, and rules.hpp says when a step commits in each mode.
//
// A sink or an observer may run Python, so what can reach one is not `noexcept`; see attempt().
// Nothing here throws.
#pragma once

#include "coordinator/core/collector.hpp"
#include "coordinator/core/history.hpp"
#include "coordinator/core/roster.hpp"

namespace stepwire {

// A raw session is started by its first payload. The others are opened, rank by rank.
enum class Mode { kRaw, kSync, kAsync, kGeo };

struct Session {
  Header config{};  // `config.session` is 0 if there has been none, or the last one has ended.
  Mode mode = Mode::kRaw;
  bool is_narrow = false;  // The rows and gradients of sparse tables travel in bfloat16.
  int64_t committed = -1;
  Status failure = STEPWIRE_OK;
  std::string title;  // What messages call the session.

  bool is_live() const noexcept { return config.session && !failure; }
  bool is_opened() const noexcept { return mode != Mode::kRaw; }
  bool is_asynchronous() const noexcept { return mode == Mode::kAsync || mode == Mode::kGeo; }
  bool narrows(const Member& table) const noexcept { return is_narrow && !table.is_dense; }
};

struct MergedStep {
  const Member* lead;
  std::span<TableStep> tables;  // The tables' clocks are still those from before the step.
  Header header;  // An asynchronous step has its rank here, and that rank's number for it.
  Mode mode;
  uint64_t stamp;
  bool is_replay;  // The step was acknowledged once, so it must be written even if it overflows.
};

// A sink gets each merged step once, empty ones too. One that fails writes the cause.
struct Sink {
  Status (*apply)(void* context, const MergedStep& step, std::string* cause);
  void* context;
};

// An observer hears of each change that a payload makes other than by a step, after the change and
// before any reply can go out.
struct Observer {
  enum class Notice { kStarted, kConfirmed, kRankClosed, kFailed, kAbortedEarly };
  // `subject` is the step for kConfirmed, the rank for kRankClosed, and otherwise the session.
  void (*notify)(void* context, Notice notice, uint64_t subject);
  void* context;  // In stepwire's server, this is the Python `Steps` that owns these steps.
};

class Steps {
 public:
  Steps(std::string name, uint32_t dim, Workspace* workspace, Sink sink) noexcept
      : own{std::move(name), dim}, workspace(workspace), sink(sink), chunks(workspace) {}
  // The tables of a live session may be destroyed in any order.
  ~Steps() { (own.lead ? own.lead : this)->release_members(); }

  // Takes the memory for the next session, so that start() cannot fail. This one must be over.
  [[nodiscard]] bool reserve(uint32_t world, size_t tables) noexcept;
  // Starts a session, with empty seats, in place of one that is over. The session is on this table
  // and on `others`, which have no live session either.
  Status start(Session started, int64_t staleness, std::span<Member* const> others = {}) noexcept;
  // The tables of the live session, this one first.
  std::span<Member* const> members() const noexcept { return {members_.data(), member_count_}; }
  // Gives the sink the merged chunks of the ranks from `first` to before `end`, or fails the
  // session.
  Status apply(Header header, uint32_t first, uint32_t end);
  // Takes a step that a journal has kept through the same merge and sink. Each of `tables` is one
  // of the session's, with its sums as one chunk. A failure leaves the session as it was.
  Status replay(int64_t step, uint32_t rank, uint64_t stamp, std::span<TableStep> tables,
                std::string* cause);
  // Notes that every shard has the steps before this one, which can then no longer be undone.
  void confirm(int64_t step);
  // Follows the tables' clocks after a repair. With `resend` the ranks must send their step again.
  void realign(bool resend) noexcept;
  // Commits what is complete in the live session, if any, and has been held until now.
  void commit_complete();
  // The last rank to close ends the session.
  void close_rank(uint32_t rank);
  void end() noexcept;
  // Drops a rank's chunks, since its holder has left or will send them again.
  void drop_chunks(uint32_t rank) noexcept;
  void fail(Status status, std::string cause);
  // Fails the session with this id if it is live. If there is no live one and the id is new, the
  // abort has overtaken its first submit, and the id is remembered as failed.
  Status abort(uint64_t id, std::string cause);
  // Remembers an id as failed, unless a session has had it.
  Status fail_in_advance(uint64_t id, std::string cause);

  // Between pause() and resume(), complete steps wait, so that this table's store holds still.
  // Pauses may overlap.
  void pause() noexcept { ++own.pauses; }
  void resume();
  // Whether a complete step has to wait, for a pause of one of its tables or for a repair.
  bool is_paused() const noexcept;
  bool is_frozen() const noexcept { return own.repair.is_frozen() && session.mode == Mode::kSync; }

  // The count grows whenever a reply that was told to wait may have become ready.
  uint64_t changes() const noexcept { return changes_ + roster.changes(); }
  void notify(Observer::Notice notice, uint64_t subject) const;

  Member own;
  Workspace* const workspace;
  Sink sink;
  Observer observer{};
  Session session;
  ChunkCollector chunks;
  Roster roster;
  History history;

 private:
  // Sets `*tables` to those that take part in the step, each with its rows.
  Status deal(const Header& header, uint32_t first, uint32_t end, std::span<TableStep>* tables,
              std::string* cause) noexcept;
  Status merge(uint32_t lead_dim, std::span<TableStep> tables, std::string* cause) noexcept;
  // Merges the step, gives it to the sink, and counts it.
  Status write_merged(MergedStep step, std::string* cause);
  void count(const TableStep& step, uint64_t stamp) noexcept;
  // True if some table's last step could have been undone until now.
  bool confirm_tables(int64_t step) noexcept;
  void release_members() noexcept;

  Array<Member*> members_;
  size_t member_count_ = 0;
  Array<TableStep> table_steps_;
  uint64_t changes_ = 0;
};

}  // namespace stepwire
