// A server's threads: the loop with its helpers, and a worker that reads a table while pulls go on.
#include "table/table.hpp"

#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "check.hpp"
#include "table/multi_table.hpp"
#include "table/snapshot.hpp"

using namespace stepwire;

namespace {

// Every array has its exact size, so that ASan sees one item too many.
struct Batch {
  std::vector<uint64_t> keys;
  std::vector<float> floats;
};

Batch pull(Table& table, std::mt19937_64& random, size_t count, uint64_t key_limit) {
  Batch batch{std::vector<uint64_t>(count), std::vector<float>(count * table.dim())};
  for (uint64_t& key : batch.keys) key = mix64(random() % key_limit);
  std::vector<Entries::Id> ids(count);
  const TablePull pulls[] = {{&table, batch.keys.data(), count, ids.data(), nullptr}};
  locate(pulls, true);
  table.gather(batch.keys.data(), ids.data(), count, true,
               reinterpret_cast<char*>(batch.floats.data()));
  return batch;
}

struct SavedPart {
  Part part{};
  std::vector<uint64_t> keys, counter_keys;
  std::vector<float> values, slots;
  std::vector<int64_t> touched, counter_touched;
  std::vector<uint32_t> counts;
};

template <class T>
T* sized(std::vector<T>& column, size_t count) {
  column.resize(count);
  return column.data();
}

void save(Table& table, bool evicts, SavedPart* saved) {
  const auto snapshot = std::make_unique<Snapshot>(&table, false);
  Part& part = saved->part;
  part.dim = table.dim();
  part.slot_floats = table.slot_floats();
  snapshot->select(size_t{1} << 18, &part);
  check(!snapshot->has_failed(), "a part fits");
  part.keys = sized(saved->keys, part.rows);
  part.values = sized(saved->values, part.rows * part.dim);
  part.slots = sized(saved->slots, part.rows * part.slot_floats);
  part.touched = evicts ? sized(saved->touched, part.rows) : nullptr;
  part.counter_keys = sized(saved->counter_keys, part.counters);
  part.counts = sized(saved->counts, part.counters);
  part.counter_touched = evicts ? sized(saved->counter_touched, part.counters) : nullptr;
  snapshot->copy(part);
}

bool same(Digest a, Digest b) { return a.high == b.high && a.low == b.low; }

TableSettings draw_settings(uint64_t seed, std::mt19937_64& random) {
  constexpr uint32_t kDims[] = {1, 3, 8, 16, 21, 32, 64, 128};
  const auto kind = OptimizerKind(seed % 6);
  const bool accumulates = kind == OptimizerKind::kAdagrad || kind == OptimizerKind::kGroupAdagrad;
  return {kDims[random() % std::size(kDims)],
          {kind, accumulates ? 0.1f : 0.0f, 1e-8f, 0.9, 0.999, 0.01, 0.1, 0.02},
          {InitializerKind(random() % 3), seed, -0.1f, 0.2f, 0.1f},
          {uint32_t(1 + random() % 2), 1.0, seed},
          uint32_t(random() % 2 * 3)};
}

Digest train(uint64_t seed, Storage* storage) {
  constexpr int64_t kSteps = 6;
  std::mt19937_64 random(seed);
  const TableSettings settings = draw_settings(seed, random);
  // Enough rows that the threads share them.
  const size_t rows_max = std::min<size_t>(200'000 / settings.dim, 12'000);
  const uint64_t key_limit = rows_max << random() % 4;
  Table table(settings, 0, storage);
  Merge merge;
  for (int64_t clock = 0; clock < kSteps; ++clock) {
    std::vector<Batch> ranks(1 + random() % 2);
    std::vector<Rows> chunks;
    for (Batch& rank : ranks) {
      rank = pull(table, random, clock % 3 ? rows_max : 1 + random() % 40, key_limit);
      for (float& value : rank.floats) value = value / 2 - 0.25f;
      chunks.push_back({rank.keys.data(), rank.floats.data(), rank.keys.size()});
      // Without a peak, the step is rehearsed first.
      if (random() % 2) chunks.back().peak = kernels().peak(rank.floats.data(), rank.floats.size());
    }
    check(merge.run(chunks, settings.dim) == MergeResult::kMerged, "a step merges");
    const Step step{clock, 0.1f, uint32_t(ranks.size())};
    const TableChange change[] = {{&table, &merge, step}};
    size_t refuser;
    check(reserve_step(change, &refuser) == StepResult::kReserved, "a step fits");
    write_step(change);
    const Rows& rows = chunks[0];
    check(merge.keep_last(rows.keys, rows.grads, rows.count / 20, settings.dim), "rows merge");
    check(table.reserve_assign(merge), "rows fit");
    table.write_assign(merge, clock % 2);
    table.erase(rows.keys + rows.count / 2, rows.count / 30);
    if (random() % 2) storage->trim(), merge.scratch.trim();
  }

  Digest digest;
  std::thread worker([&] { digest = table.digest(); });
  pull(table, random, rows_max, key_limit);
  SavedPart saved;
  save(table, settings.evict_after, &saved);  // Only the table's owner may read a snapshot.
  worker.join();
  Table loaded(settings, kSteps, storage);
  check(loaded.restore(saved.part), "a load fits");
  check(same(loaded.digest(), digest), "a load has the bits that were saved");
  check(storage->budget.used == table.bytes() + loaded.bytes(), "the budget counts every byte");
  return digest;
}

}  // namespace

void stress_table(uint64_t seed) {
  Storage alone, helped;
  std::vector<std::thread> helpers(1 + seed % 3);
  for (std::thread& helper : helpers) helper = std::thread([&] { helped.threads.help(); });
  check(same(train(seed, &alone), train(seed, &helped)), "helpers change no bit");
  helped.threads.stop();
  for (std::thread& helper : helpers) helper.join();
  alone.trim(), alone.trim();
  const Budget& left = alone.budget;
  check(!left.used && !left.scratch && !left.needed && !left.index_slack, "all memory comes back");
}
