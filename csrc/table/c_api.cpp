// The table of <stepwire/stepwire.h>.
#include <cfloat>
#include <cinttypes>
#include <cstdio>

#include "api/c_calls.hpp"
#include "table/multi_table.hpp"
#include "table/options.hpp"
#include "table/refusals.hpp"

using namespace stepwire;

struct stepwire_table {
  stepwire_table(std::string_view name, const stepwire_table_options& options)
      : name(name), table(table_settings(name, options), 0, &storage) {
    if (options.max_memory) storage.budget.limit = options.max_memory;
  }

  const std::string name;
  std::mutex mutex;
  Storage storage;
  Table table;
  Merge merge;
  Scratch::Of<float> summed{&merge.scratch};
  Scratch::Of<Entries::Id> ids{&merge.scratch};
  int64_t clock = 0;
};

namespace {

// The table has no clock, so it gives back the scratch that this many steps have not needed.
constexpr int64_t kStepsBetweenTrims = 64;

// Checks a call's keys, and its `dim` floats for each.
void check_rows(const stepwire_table* handle, const uint64_t* keys, size_t count, const float* rows,
                const char* name) {
  if (count >= UINT32_MAX) {
    throw Error(STEPWIRE_BAD_ARGUMENT,
                {"a call takes up to ", grouped(UINT32_MAX - 1), " keys, not ", grouped(count)});
  }
  check_array(keys, count, sizeof *keys, alignof(uint64_t), "keys");
  check_array(rows, count, required(handle, "table")->table.dim() * sizeof *rows, alignof(float),
              name);
}

Error refusal(const stepwire_table& handle, Status status, Pieces why) {
  return {status, {"table ", in_quotes(handle.name), ": ", concat(why)}};
}

Error no_memory(const stepwire_table& handle) {
  const Budget& budget = handle.storage.budget;
  const std::string cap =
      budget.limit == SIZE_MAX ? "" : concat({", and max_memory is ", grouped(budget.limit)});
  return refusal(handle, STEPWIRE_OUT_OF_MEMORY,
                 {"there is no memory for this change, so no row was changed. The table holds ",
                  grouped(budget.used), " bytes", cap, "; give it more, or set evict_after"});
}

// Returns the largest of the floats, which must all be finite.
Magnitude checked_peak(const stepwire_table& handle, const uint64_t* keys, size_t count,
                       const float* rows) {
  const size_t dim = handle.table.dim();
  const Magnitude peak = kernels().peak(rows, count * dim);
  if (peak < kInfinite) return peak;
  throw refusal(handle, STEPWIRE_NOT_FINITE,
                {"key ", keys[kernels().first_not_finite(rows, count * dim) / dim],
                 " has a NaN or an infinity, so no row was changed; clip it, or leave it out"});
}

// Leaves the step's unique keys and their sums in the table's merge. `rows` must outlive that
// result.
void merge_step(stepwire_table* handle, Rows* rows) {
  const size_t dim = handle->table.dim();
  Merge& merge = handle->merge;
  if (!merge.keep_last(rows->keys, rows->grads, rows->count, dim)) throw no_memory(*handle);
  if (merge.size() == rows->count) return merge.set_peak(rows->peak);
  // A merge sums in place, and the gradients are the caller's.
  if (!handle->summed.reserve(rows->count * dim)) throw no_memory(*handle);
  std::copy_n(rows->grads, rows->count * dim, handle->summed.data());
  rows->grads = handle->summed.data();
  const MergeResult result = merge.run({rows, 1}, dim);
  if (result == MergeResult::kNoMemory) throw no_memory(*handle);
  if (result == MergeResult::kMerged) return;
  throw refusal(
      *handle, STEPWIRE_NOT_FINITE,
      {"the gradients of key ", merge.overflowed_key(),
       " add up to more than float32 can hold, so no row was changed; clip or scale them"});
}

}  // namespace

stepwire_status stepwire_table_defaults(uint32_t dim, uint32_t optimizer,
                                        stepwire_table_options* options, stepwire_error* error) {
  return c_call(error, [&] {
    stepwire_table_options made{};
    made.size = read_options(required(options, "options")).size;
    made.dim = dim;
    made.optimizer = optimizer;
    made.initializer = STEPWIRE_NORMAL;
    made.std = 0.01;
    if (optimizer == STEPWIRE_ADAGRAD || optimizer == STEPWIRE_GROUP_ADAGRAD) {
      made.eps = 1e-10;
    } else if (optimizer != STEPWIRE_SGD) {
      made.eps = optimizer == STEPWIRE_FTRL ? 1 : 1e-8;
    }
    if (optimizer == STEPWIRE_ADAMW) made.weight_decay = 0.01;
    if (optimizer == STEPWIRE_ADAM || optimizer == STEPWIRE_GROUP_ADAM ||
        optimizer == STEPWIRE_ADAMW || optimizer == STEPWIRE_ADAM_LATE_EPS) {
      made.beta1 = 0.9;
      made.beta2 = 0.999;
    }
    check_options(made);
    *options = made;
  });
}

stepwire_status stepwire_table_create(const char* name, const stepwire_table_options* given,
                                      stepwire_table** table, stepwire_error* error) {
  return c_call(error, [&] {
    *required(table, "table") = nullptr;
    const stepwire_table_options options = read_options(required(given, "options"));
    check_options(options);
    *table = new stepwire_table(checked_name(name), options);
  });
}

void stepwire_table_destroy(stepwire_table* table) { delete table; }

stepwire_status stepwire_table_pull(stepwire_table* handle, const uint64_t* keys, size_t count,
                                    int initial, float* rows, stepwire_error* error) {
  return c_call(error, [&] {
    check_rows(handle, keys, count, rows, "rows");
    if (!count) return;
    const std::lock_guard lock(handle->mutex);
    if (!handle->ids.reserve(count)) throw std::bad_alloc();
    handle->table.locate(keys, count, handle->ids.data());
    handle->table.gather(keys, handle->ids.data(), count, initial, reinterpret_cast<char*>(rows));
  });
}

stepwire_status stepwire_table_apply(stepwire_table* handle, const uint64_t* keys, size_t count,
                                     const float* grads, float learning_rate,
                                     stepwire_error* error) {
  return c_call(error, [&] {
    check_rows(handle, keys, count, grads, "grads");
    if (!(learning_rate >= 0 && learning_rate <= FLT_MAX)) {
      throw Error(STEPWIRE_BAD_ARGUMENT,
                  {"learning_rate must be finite and not negative, not ", learning_rate});
    }
    Rows rows{keys, const_cast<float*>(grads), count, checked_peak(*handle, keys, count, grads)};
    const std::lock_guard lock(handle->mutex);
    merge_step(handle, &rows);
    const TableChange change[] = {
        {&handle->table, &handle->merge, {handle->clock, learning_rate, 1}}};
    size_t refuser;
    const StepResult result = reserve_step(change, &refuser);
    if (result == StepResult::kNoMemory) throw no_memory(*handle);
    if (result == StepResult::kNotFinite)
      throw refusal(*handle, STEPWIRE_NOT_FINITE,
                    {"the step is refused, as ", explain_overflow(handle->table)});
    write_step(change);
    if (++handle->clock % kStepsBetweenTrims) return;
    handle->storage.trim();
    handle->merge.scratch.trim();
  });
}

stepwire_status stepwire_table_assign(stepwire_table* handle, const uint64_t* keys, size_t count,
                                      const float* rows, int replace, stepwire_error* error) {
  return c_call(error, [&] {
    check_rows(handle, keys, count, rows, "rows");
    checked_peak(*handle, keys, count, rows);
    const std::lock_guard lock(handle->mutex);
    Merge& unique = handle->merge;
    if (!unique.keep_last(keys, rows, count, handle->table.dim()) ||
        !handle->table.reserve_assign(unique))
      throw no_memory(*handle);
    handle->table.write_assign(unique, replace);
  });
}

stepwire_status stepwire_table_delete(stepwire_table* handle, const uint64_t* keys, size_t count,
                                      stepwire_error* error) {
  return c_call(error, [&] {
    check_array(keys, count, sizeof *keys, alignof(uint64_t), "keys");
    const std::lock_guard lock(required(handle, "table")->mutex);
    handle->table.erase(keys, count);
  });
}

stepwire_status stepwire_table_rows(stepwire_table* handle, uint64_t* rows, stepwire_error* error) {
  return c_call(error, [&] {
    const std::lock_guard lock(required(handle, "table")->mutex);
    *required(rows, "rows") = handle->table.size();
  });
}

stepwire_status stepwire_table_digest(stepwire_table* handle, char digest[33],
                                      stepwire_error* error) {
  return c_call(error, [&] {
    required(digest, "digest");
    const std::lock_guard lock(required(handle, "table")->mutex);
    const Digest sums = handle->table.digest();
    std::snprintf(digest, 33, "%016" PRIx64 "%016" PRIx64, sums.high, sums.low);
  });
}
