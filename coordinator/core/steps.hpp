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
  Header config{};  // Its `session` is 0 if there has been none, or if the last one has ended.
  Mode mode = Mode::kRaw;
  int64_t committed = -1;
  Status failure = STEPWIRE_OK;
  uint32_t version = 1;  // Of the frames that its ranks speak.
  std::string title;     // What messages call it.

  bool is_live() const noexcept { return config.session && !failure; }
  bool is_opened() const noexcept { return mode != Mode::kRaw; }
  bool is_asynchronous() const noexcept { return mode == Mode::kAsync || mode == Mode::kGeo; }
  // Whether its ranks bring the shards back together when they are apart.
  bool is_repairable() const noexcept { return version > 1 && mode == Mode::kSync; }
};

struct MergedStep {
  const Member* lead;
  std::span<TableStep> tables;  // Their clocks are still those from before the step.
  Header header;  // In the asynchronous modes it has the rank, and that rank's number for the step.
  Mode mode;
  uint64_t stamp;
};

// Gets each merged step once, empty ones too. If it fails, it writes the cause.
struct Sink {
  Status (*apply)(void* context, const MergedStep& step, std::string* cause);
  void* context;
};

// Hears of each change of the session other than a step, after it and before any reply can go out.
struct Observer {
  enum class Event { kStarted, kRankClosed, kFailed, kAbortedEarly };
  // `subject` is the rank for kRankClosed, and otherwise the session.
  void (*notify)(void* context, Event event, uint64_t subject);
  void* context;
};

class Steps {
 public:
  Steps(std::string name, uint32_t dim, Workspace* workspace, Sink sink) noexcept
      : own{std::move(name), dim}, workspace(workspace), sink(sink), chunks(workspace) {}
  ~Steps() { release_members(); }

  // Starts a session, with empty seats, in place of one that is over. It is on this table and on
  // `others`, which have no live session either, and which must last for as long as it is live.
  Status start(Session started, int64_t staleness, std::span<Member* const> others = {}) noexcept;
  // The tables of the live session, this one first.
  std::span<Member* const> members() const noexcept { return {members_.data(), member_count_}; }
  // Gives the sink the merged chunks of the ranks from `first` to before `end`, or fails the
  // session.
  Status apply(Header header, uint32_t first, uint32_t end);
  // These count a step that the sink has had, for one table and then for the session. In the
  // asynchronous modes it is this rank's alone.
  void count_table(Member* table, bool is_skipped, uint64_t stamp) noexcept;
  void count_step(uint32_t rank, int64_t step) noexcept;
  // Notes that every shard has the steps before this one, which can then no longer be undone.
  void confirm(int64_t step) noexcept;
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

  // Between these two, complete steps wait, so that this table's store holds still. Pauses may
  // overlap.
  void pause() noexcept { ++own.pauses; }
  void resume();
  // Whether a complete step has to wait, for a pause of one of its tables or for a repair.
  bool is_held() const noexcept;
  bool is_frozen() const noexcept { return own.frozen && session.is_repairable(); }

  // It grows whenever a reply that was told to wait may have become ready.
  uint64_t changes() const noexcept { return changes_ + roster.changes(); }
  void notify(Observer::Event event, uint64_t subject) const;

  Member own;
  Workspace* const workspace;
  Sink sink;
  Observer observer{};
  Session session;
  ChunkCollector chunks;
  Roster roster;
  History history;

 private:
  // Sets `*count` to how many tables take part, which are then the first of `table_steps_`.
  Status merge(const Header& header, uint32_t first, uint32_t end, size_t* count,
               std::string* cause) noexcept;
  void release_members() noexcept;

  Array<Member*> members_;
  size_t member_count_ = 0;
  Array<TableStep> table_steps_;
  uint64_t changes_ = 0;
};

}  // namespace stepwire
