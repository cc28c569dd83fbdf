#include "table/multi_table.hpp"

namespace stepwire {
namespace {

// So many keys, or floats, are worth handing to another thread.
constexpr size_t kPieceKeys = 2048, kPieceFloats = 16384;
// Fewer keys than this are still in the cache when their step comes.
constexpr size_t kRememberedKeysMin = 1024;

size_t count_keys(std::span<const TablePull> pulls) noexcept {
  size_t keys = 0;
  for (const TablePull& pull : pulls) keys += pull.count;
  return keys;
}

size_t count_keys(std::span<const TableChange> changes) noexcept {
  size_t keys = 0;
  for (const TableChange& change : changes) keys += change.merged->size();
  return keys;
}

void find_ids(std::span<const TablePull> pulls) noexcept {
  pulls[0].table->storage()->threads.for_each(
      pulls.size(), kPieceKeys, [&](size_t n) { return pulls[n].count; },
      [&](size_t n) { pulls[n].table->locate(pulls[n].keys, pulls[n].count, pulls[n].ids); });
}

void remember(std::span<const TablePull> parts, bool are_pulls) noexcept {
  for (const TablePull& part : parts)
    part.table->remember(part.keys, part.ids, part.count, are_pulls);
}

bool make_private(std::span<const TableChange> changes, bool is_logged) noexcept {
  size_t floats = 0;
  bool is_needed = false;
  for (const auto& [table, merged, step] : changes) {
    if (!merged->is_shared()) continue;
    floats += merged->size() * merged->dim();
    is_needed = is_needed || is_logged || !table->can_read_shared(*merged, step);
  }
  if (!is_needed) return true;
  Storage* const storage = changes[0].table->storage();
  if (!storage->private_sums.reserve(floats)) return false;
  for (float* room = storage->private_sums.data(); const TableChange& change : changes) {
    if (!change.merged->is_shared()) continue;
    change.merged->make_private(room, &storage->threads);
    room += change.merged->size() * change.merged->dim();
  }
  return true;
}

StepResult reserve(std::span<const TableChange> changes, size_t& at, size_t& taken) noexcept {
  Storage* const storage = changes[0].table->storage();
  size_t keys = 0, rows = 0, bytes = 0;
  for (at = 0; at < changes.size(); ++at) {
    const auto& [table, merged, step] = changes[at];
    if (const StepResult result = table->check_step(*merged, step); result != StepResult::kReserved)
      return result;
    table->place_change(keys, rows);
    keys += merged->size();
    rows += count_rows(merged->chunks());
  }
  at = 0;
  if (!storage->reserve(keys, rows)) return StepResult::kNoMemory;
  storage->threads.for_each(
      changes.size(), kPieceKeys, [&](size_t n) { return changes[n].merged->size(); },
      [&](size_t n) { changes[n].table->look_up(*changes[n].merged, &changes[n].step); });
  // Memory that a table has taken stays with it, so none takes any unless all have room.
  for (at = 0; at < changes.size(); ++at) {
    const auto& [table, merged, step] = changes[at];
    if (!table->has_room(*merged, &step, &bytes)) return StepResult::kNoMemory;
  }
  for (at = 0; at < changes.size(); taken = ++at) {
    const auto& [table, merged, step] = changes[at];
    if (!table->take_memory(*merged, &step)) return StepResult::kNoMemory;
  }
  return StepResult::kReserved;
}

}  // namespace

void locate(std::span<const TablePull> pulls, bool for_step) noexcept {
  const size_t keys = count_keys(pulls);
  const Timed timed(&pulls[0].table->storage()->threads.profile.pulling, keys);
  find_ids(pulls);
  if (for_step && keys >= kRememberedKeysMin) remember(pulls, true);
}

bool locate_early(std::span<TablePull> parts) noexcept {
  const auto is_needless = [](const TablePull& part) {
    return !part.count || part.table->remembers_pulls();
  };
  parts = {parts.begin(), std::remove_if(parts.begin(), parts.end(), is_needless)};
  const size_t keys = count_keys(parts);
  if (keys < kRememberedKeysMin) return false;
  Storage* const storage = parts[0].table->storage();
  if (!storage->lookups.has_room(keys, parts.size()) || !storage->recalled.reserve(keys))
    return false;
  const Timed timed(&storage->threads.profile.finding, keys);
  for (Entries::Id* ids = storage->recalled.data(); TablePull& part : parts)
    part.ids = std::exchange(ids, ids + part.count);
  find_ids(parts);
  remember(parts, false);
  return true;
}

void gather(std::span<const TablePull> pulls, bool initial) noexcept {
  ThreadPool& threads = pulls[0].table->storage()->threads;
  const Timed timed(&threads.profile.pulling, count_keys(pulls));
  threads.for_each(
      pulls.size(), kPieceFloats, [&](size_t n) { return pulls[n].count * pulls[n].table->dim(); },
      [&](size_t n) {
        const auto& [table, keys, count, ids, out] = pulls[n];
        table->gather(keys, ids, count, initial, out);
      });
}

StepResult reserve_step(std::span<const TableChange> changes, size_t* refuser,
                        bool is_logged) noexcept {
  if (changes.empty()) return StepResult::kReserved;
  const Timed timed(&changes[0].table->storage()->threads.profile.finding, count_keys(changes));
  size_t taken = *refuser = 0;
  const StepResult result =
      make_private(changes, is_logged) ? reserve(changes, *refuser, taken) : StepResult::kNoMemory;
  for (size_t n = 0; result != StepResult::kReserved && n < changes.size(); ++n)
    changes[n].table->cancel_step(n < taken);
  return result;
}

void write_step(std::span<const TableChange> changes) noexcept {
  if (changes.empty()) return;
  ThreadPool& threads = changes[0].table->storage()->threads;
  ++changes[0].table->storage()->watching.steps;
  const Timed timed(&threads.profile.writing, count_keys(changes));
  threads.for_each(
      changes.size(), kPieceFloats,
      [&](size_t n) { return changes[n].merged->size() * changes[n].table->dim(); },
      [&](size_t n) { changes[n].table->write_step(*changes[n].merged, changes[n].step); });
  for (const TableChange& change : changes) change.table->end_step();
}

void write_step_beside(std::span<const TableChange> changes, void (*log)(void*),
                       void* context) noexcept {
  const auto write = [&] { write_step(changes); };
  if (count_keys(changes) < kPieceKeys) return log(context), write();
  changes[0].table->storage()->threads.beside(log, context, write);
}

}  // namespace stepwire
