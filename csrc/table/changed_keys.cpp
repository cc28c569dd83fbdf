#include "table/changed_keys.hpp"

namespace stepwire {

ChangedKeys::ChangedKeys(Table* table, double fraction) noexcept
    : table_(table), watching_(table->storage()->watching), fraction_(fraction) {
  if (!table->entries().watch(this)) table_ = nullptr;
}

void ChangedKeys::lose_track() noexcept {
  if (!table_) return;
  std::exchange(table_, nullptr)->entries().unwatch(this);
  listed_.release(), spare_.release(), changed_.release(), removed_.release();
  size_ = removed_count_ = 0;
  count_bytes();
}

void ChangedKeys::add_last_step() noexcept {
  if (!table_) return;
  const Entries& entries = table_->entries();
  table_->undo_record().visit([&](uint64_t key, uint32_t, uint32_t, const float*) {
    Entries::Id id;
    entries.find(&key, 1, &id);
    if (table_) has_placed(key, id);
  });
}

void ChangedKeys::will_change(std::span<const uint64_t> keys, const Entries::Id* ids) noexcept {
  if (std::exchange(reports_next_change, false)) watching_.wants_attention = true;
  if (!make_room(keys.size(), 0)) return;
  if (!listed_.cover(table_->entries(), false)) return lose_track();
  constexpr size_t kAtOnce = 1024;
  for (size_t next = 0; next < keys.size(); next += kAtOnce) {
    uint16_t found[kAtOnce];
    const size_t count =
        listed_.set_all({ids + next, std::min(kAtOnce, keys.size() - next)}, true, found);
    for (const size_t at : std::span(found, count))
      changed_[size_++] = {keys[next + at], ids[next + at]};
  }
}

void ChangedKeys::will_free(uint64_t key, Entries::Id id) noexcept {
  const bool was_listed = listed_.take(id);
  has_freed_ |= was_listed;
  // Whoever has the entry has its age too, and lets it expire without being told.
  if (!table_->entries().is_live(id) && !(was_listed && has_retreated_)) return;
  if (std::exchange(reports_next_change, false)) watching_.wants_attention = true;
  if (make_room(0, 1)) removed_[removed_count_++] = key;
}

bool ChangedKeys::make_room(size_t more, size_t more_removed) noexcept {
  constexpr size_t kAlwaysListed = 1 << 16;
  const Entries& entries = table_->entries();
  const size_t most = kAlwaysListed + fraction_ * (entries.row_ids() + entries.counter_ids());
  const size_t before = counted_bytes_;
  const bool fits = size_ + removed_count_ <= most && changed_.reserve(size_ + more, size_) &&
                    removed_.reserve(removed_count_ + more_removed, removed_count_);
  count_bytes();
  const bool is_over = watching_.bytes - watching_.pre_image_bytes > watching_.room();
  if (!fits || (counted_bytes_ > before && is_over)) lose_track();
  return table_;
}

void ChangedKeys::count_bytes() noexcept {
  const size_t bytes = listed_.bytes() + spare_.bytes() + changed_.capacity() * sizeof(Changed) +
                       removed_.capacity() * sizeof(uint64_t);
  if (bytes != counted_bytes_) watching_.bytes += bytes - std::exchange(counted_bytes_, bytes);
}

}  // namespace stepwire
