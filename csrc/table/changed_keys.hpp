#pragma once

#include "table/id_set.hpp"
#include "table/table.hpp"

namespace stepwire {

// The keys of a table that have changed since some moment, for a delta or a follower. A key that
// changes again costs nothing more. It is for the thread that owns the table.
class ChangedKeys final : Watcher {
 public:
  struct Changed {
    uint64_t key;
    Entries::Id id;
  };

  // Listing more than `fraction` of the entries is not worth its memory, and it then loses track.
  ChangedKeys(Table* table, double fraction) noexcept;
  ~ChangedKeys() { lose_track(); }

  bool is_lost() const noexcept { return !table_; }
  bool is_empty() const noexcept { return !size_ && !removed_count_; }
  // Lists the keys of the table's last step, for a reader who has had the table before that.
  void add_last_step() noexcept;
  void lose_track() noexcept override;

  // The next change clears this flag, and sets the storage's `wants_attention`.
  bool reports_next_change = false;

 private:
  friend class Snapshot;

  void will_change(std::span<const uint64_t> keys, const Entries::Id* ids) noexcept override;
  void will_free(uint64_t key, Entries::Id id) noexcept override;
  void has_placed(uint64_t key, Entries::Id id) noexcept override { will_change({&key, 1}, &id); }
  void has_retreated() noexcept override { has_retreated_ = true; }
  bool make_room(size_t more, size_t more_removed) noexcept;
  void count_bytes() noexcept;

  Table* table_;
  Watching& watching_;
  const double fraction_;
  // `spare_` is empty, and saves a follower's next change set its page faults.
  IdSet listed_, spare_;
  Array<Changed> changed_;
  Array<uint64_t> removed_;  // These keys were deleted at some time, and may be back.
  size_t size_ = 0, removed_count_ = 0, counted_bytes_ = 0;
  bool has_freed_ = false;  // Some listed id may be another key's by now.
  // An undo may have made a listed entry older, so that it expires before its copy does.
  bool has_retreated_ = false;
};

}  // namespace stepwire
