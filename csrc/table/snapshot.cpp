#include "table/snapshot.hpp"

namespace stepwire {
namespace {

constexpr size_t kListedMax = Entries::kSegmentEntriesMax;

}  // namespace

Snapshot::Snapshot(Table* table, bool weights_only, ChangedKeys* since, bool empties) noexcept
    : table_(*table),
      entries_(table->entries()),
      weights_only_(weights_only),
      is_listed_(since),
      dim_(table->dim()),
      row_floats_(dim_ + (weights_only ? 0 : table->slot_floats())),
      clock_(entries_.clock()),
      rows_(table->size()),
      pre_images_(row_floats_, &table->storage()->watching) {
  const bool has_begun = since ? begin_delta(since, empties) : pending_.cover(entries_, true);
  has_failed_ |= !has_begun || !entries_.watch(this);
  counted_bytes_ = pending_.bytes() + listed_count_ * sizeof(ChangedKeys::Changed);
  table->storage()->watching.bytes += counted_bytes_;
}

Snapshot::~Snapshot() {
  entries_.unwatch(this);
  table_.storage()->watching.bytes -= counted_bytes_;
}

bool Snapshot::begin_delta(ChangedKeys* since, bool empties) noexcept {
  is_delta_ = true;
  has_stale_ids_ = since->has_freed_;
  if (!listed_.reserve(since->size_)) return false;
  std::copy_n(since->changed_.data(), listed_count_ = since->size_, listed_.data());
  const auto note_if_gone = [&](uint64_t key) {
    Id id;
    entries_.find(&key, 1, &id);
    set_gone(key, id == Entries::kAbsent || !wants(id));
  };
  std::for_each_n(since->removed_.data(), since->removed_count_, note_if_gone);
  for (size_t i = 0; since->has_retreated_ && i < listed_count_; ++i) note_if_gone(listed_[i].key);
  if (!empties) return pending_.copy_from(since->listed_);
  pending_.swap(&since->listed_);
  since->listed_.swap(&since->spare_);
  since->size_ = since->removed_count_ = 0;
  since->has_freed_ = since->has_retreated_ = false;
  since->count_bytes();
  return true;
}

void Snapshot::recycle(ChangedKeys* emptied) noexcept {
  if (is_finished() && !has_failed_ && !emptied->is_lost()) emptied->spare_.swap(&pending_);
}

int64_t Snapshot::touched(uint32_t stamp) const noexcept {
  // After a rewind, a row that was assigned since the step is ahead of the clock.
  return clock_ - std::max(static_cast<int32_t>(clock_ - stamp), 0);
}

bool Snapshot::wants(Id id) const noexcept {
  if (weights_only_ && !Entries::is_row(id)) return false;
  return !entries_.evicts() || clock_ - touched(entries_.stamp_of(id)) < entries_.evict_after();
}

Snapshot::Chosen Snapshot::describe(uint64_t key, Id id) const noexcept {
  const uint32_t stamp = entries_.evicts() ? entries_.stamp_of(id) : 0;
  if (Entries::is_row(id)) return {key, entries_.row(id), 0, stamp};
  return {key, nullptr, entries_.count_of(id), stamp};
}

void Snapshot::will_change(std::span<const uint64_t> keys, const Id* ids) noexcept {
  if (is_finished()) return;
  constexpr size_t kAtOnce = 256;
  for (size_t next = 0; next < keys.size() && !has_failed_; next += kAtOnce) {
    uint16_t found[kAtOnce];
    const size_t count =
        pending_.set_all({ids + next, std::min(kAtOnce, keys.size() - next)}, false, found);
    for (const size_t at : std::span(found, count)) {
      if (Entries::is_row(ids[next + at])) prefetch_row(entries_.row(ids[next + at]), row_floats_);
    }
    for (const size_t at : std::span(found, count)) {
      const size_t i = next + at;
      // A later part of the base may yet say otherwise, until the reading has begun.
      if (wants(ids[i]) && !(has_begun_ && unchanged_.has(ids[i])))
        keep_pre_image(describe(keys[i], ids[i]));
    }
  }
}

void Snapshot::keep_pre_image(const Chosen& entry) noexcept {
  PreImages::Copy* const copy = pre_images_.push();
  has_failed_ |= !copy;
  if (!copy) return;
  *copy = {entry.key, entry.count, entry.stamp};
  if (!entry.count) std::copy_n(entry.row, row_floats_, copy->row());
}

void Snapshot::set_gone(uint64_t key, bool is_gone) noexcept {
  uint32_t before;
  has_failed_ |= !gone_.put(key, is_gone ? 0 : Index::kAbsent, &before);
}

void Snapshot::rewind() noexcept {
  --clock_;
  rows_ += entries_.revivable_rows();
  table_.undo_record().visit([&](uint64_t key, uint32_t count, uint32_t stamp, const float* row) {
    Id id;
    entries_.find(&key, 1, &id);
    pending_.take(id);
    rows_ += (row != nullptr) - (Entries::is_row(id) && wants(id));
    if (row || (count && !weights_only_)) {
      keep_pre_image({key, row, count, stamp});
    } else if (is_delta_) {
      set_gone(key, true);
    }
  });
}

void Snapshot::compare(const uint64_t* keys, const uint64_t* fingerprints, size_t count) noexcept {
  is_delta_ = true;
  for (size_t done = 0; done < count; done += kListedMax) {
    const size_t size = std::min(kListedMax, count - done);
    Id ids[kListedMax];
    entries_.find(keys + done, size, ids);
    const auto fetch = [&](size_t i) {
      if (Entries::is_row(ids[i])) prefetch_row(entries_.row(ids[i]), row_floats_);
    };
    with_prefetch(size, row_floats_, fetch, [&](size_t i) {
      const uint64_t key = keys[done + i], before = fingerprints[done + i];
      // If the key has a pre-image, select() finds that it has not gone after all.
      if (!pending_.has(ids[i]) || !wants(ids[i]))
        return set_gone(key, before != kDeletedFingerprint);
      const Chosen entry = describe(key, ids[i]);
      const int64_t clock = entries_.evicts() ? touched(entry.stamp) : 0;
      const uint64_t now =
          entry.row ? row_fingerprint(entry.row, dim_, entry.row + dim_, row_floats_ - dim_, clock)
                    : counter_fingerprint(entry.count, clock);
      unchanged_.take(ids[i]);
      has_failed_ |= now == before && !unchanged_.add(ids[i]);
    });
  }
}

bool Snapshot::is_scanned() const noexcept {
  return has_passed_end_ && next_gone_ == gone_.segment_count();
}

// A segment that splits moves entries only to a later one, so none is missed.
size_t Snapshot::list_next(uint64_t* keys, Id* ids) const noexcept {
  if (!is_listed_) return entries_.list(next_, keys, ids);
  const size_t count = std::min(kListedMax, listed_count_ - next_);
  for (size_t i = 0; i < count; ++i)
    keys[i] = listed_[next_ + i].key, ids[i] = listed_[next_ + i].id;
  if (has_stale_ids_) entries_.find(keys, count, ids);
  return count;
}

void Snapshot::choose(const Chosen& entry, Part* part) noexcept {
  (entry.count ? chosen_counters_[part->counters++] : chosen_rows_[part->rows++]) = entry;
}

void Snapshot::select(size_t entries, Part* part) noexcept {
  part->rows = part->counters = part->deletions = 0;
  const auto room = [&] { return entries - part->rows - part->counters - part->deletions; };
  if (is_listed_) entries = std::min(entries, listed_count_ + pre_images_.size() + kListedMax);
  has_failed_ |= !chosen_rows_.reserve(entries) || !chosen_counters_.reserve(entries) ||
                 !deleted_.reserve(entries);
  if (!std::exchange(has_begun_, true) && gone_.segment_count())
    pre_images_.visit(pre_images_.size(),
                      [&](PreImages::Copy* copy) { set_gone(copy->key, false); });
  if (has_failed_) return;

  uint64_t keys[kListedMax];
  Id ids[kListedMax];
  while (room() && next_gone_ < gone_.segment_count()) {
    const size_t count = gone_.list(next_gone_, 0, Index::kSegmentBuckets, keys, ids);
    next_gone_ += count <= room();
    for (const uint64_t key : std::span(keys, std::min(count, room())))
      gone_.erase(deleted_[part->deletions++] = key);
  }
  pre_images_.visit(chosen_pre_images_ = std::min(pre_images_.size(), room()),
                    [&](PreImages::Copy* copy) {
                      choose({copy->key, copy->row(), copy->count, copy->stamp}, part);
                    });
  for (size_t seen = 0; room() && !has_passed_end_ && seen < 4 * entries + kListedMax;) {
    if ((has_passed_end_ = next_ == (is_listed_ ? listed_count_ : entries_.segments()))) break;
    const size_t count = list_next(keys, ids);
    size_t i = 0;
    for (; i < count && room(); ++i) {
      if (entries_.evicts() && i + 16 < count) entries_.prefetch(ids[i + 16]);
      if (pending_.take(ids[i]) && !unchanged_.has(ids[i]) && wants(ids[i]))
        choose(describe(keys[i], ids[i]), part);
    }
    // A segment that is left half done is listed again, since its entries may move meanwhile.
    next_ += is_listed_ ? i : i == count;
    seen += count + 1;
  }
}

void Snapshot::copy(const Part& part) noexcept {
  const size_t slot_floats = row_floats_ - dim_;
  const auto copy_rows = [&](size_t begin, size_t end) {
    const Chosen* const chosen = &chosen_rows_[begin];
    const auto fetch = [&](size_t i) { prefetch_row(chosen[i].row, row_floats_); };
    with_prefetch(end - begin, row_floats_, fetch, [&](size_t i) {
      const size_t at = begin + i;
      part.keys[at] = chosen[i].key;
      std::copy_n(chosen[i].row, dim_, part.values + at * dim_);
      std::copy_n(chosen[i].row + dim_, slot_floats, part.slots + at * slot_floats);
      if (part.touched) part.touched[at] = touched(chosen[i].stamp);
    });
  };
  table_.storage()->threads.parallel_for(part.rows, 1 + 65536 / row_floats_, copy_rows);
  for (size_t i = 0; i < part.counters; ++i) {
    part.counter_keys[i] = chosen_counters_[i].key;
    part.counts[i] = chosen_counters_[i].count;
    if (part.counter_touched) part.counter_touched[i] = touched(chosen_counters_[i].stamp);
  }
  std::copy_n(deleted_.data(), part.deletions, part.deleted);
  pre_images_.pop(std::exchange(chosen_pre_images_, 0));
  if (is_finished()) chosen_rows_.release(), chosen_counters_.release(), deleted_.release();
}

}  // namespace stepwire
