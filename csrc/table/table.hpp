#pragma once

#include "base/crew.hpp"
#include "kernels/kernels.hpp"
#include "merge/merge.hpp"
#include "table/admission.hpp"
#include "table/digest.hpp"
#include "table/entries.hpp"
#include "table/lookups.hpp"
#include "table/part.hpp"

namespace stepwire {

struct TableSettings {
  uint32_t dim;
  Optimizer optimizer;
  Initializer initializer;
  Admission admission;
  uint32_t evict_after;  // 0: never.
};

// Maps 64-bit keys to rows, and grows as keys appear. One thread uses it, the owner of its crew;
// others may call digest(), or use a Dump, as long as that one changes nothing.
class Table {
 public:
  // `crew` and `budget` must outlive the table. It starts empty, after `clock` steps.
  Table(const TableSettings& settings, int64_t clock, Crew* crew, Budget* budget) noexcept;

  // A pull, in two halves. The ids hold until the table changes. `for_step`: a step is likely to
  // carry these keys next.
  void locate(const uint64_t* keys, size_t count, bool for_step, Entries::Id* ids) noexcept;
  // Writes `dim` floats for each key to `out`, which need not be aligned. An absent key gives its
  // initial row or zeros.
  void gather(const uint64_t* keys, const Entries::Id* ids, size_t count, bool initial,
              char* out) const noexcept;

  // These two return false, with nothing changed, when memory is short.
  [[nodiscard]] bool apply(const Merge& merge, const Step& step) noexcept;
  // Makes each key's row new, with these weights. Without `replace` a live row stays as it is.
  [[nodiscard]] bool assign(const uint64_t* keys, const float* weights, size_t count,
                            bool replace) noexcept;
  // After a refusal: at least this many more bytes were needed.
  size_t bytes_wanted() const noexcept { return bytes_wanted_; }
  void erase(const uint64_t* keys, size_t count) noexcept;
  // Takes a part of a checkpoint, whose entries were touched no later than now. False when memory
  // is short, and the table is then fit only to be destroyed.
  [[nodiscard]] bool restore(const Part& part) noexcept;

  size_t size() const noexcept { return entries_.live_rows(); }
  size_t bytes() const noexcept { return entries_.bytes(); }
  Digest digest() const noexcept;
  const Entries& entries() const noexcept { return entries_; }
  size_t dim() const noexcept { return settings_.dim; }
  size_t slot_floats() const noexcept { return row_floats_ - settings_.dim; }

  // While version() stays the same, so do the rows, and each is in exactly one part.
  uint64_t version() const noexcept { return version_; }
  size_t parts() const noexcept { return entries_.parts(); }
  // Writes up to Entries::kPartEntriesMax keys, and returns how many.
  size_t list_keys(size_t part, uint64_t* keys) const noexcept;

 private:
  void gather_batch(const uint64_t* keys, const Entries::Id* ids, size_t count, bool initial,
                    char* out) const noexcept;
  // Points targets_ at the row of each of these unique keys, or at null if it is to have none.
  // `step` is null outside a step, where every key is admitted.
  bool find_or_create(const Merge& merge, const Step* step) noexcept;
  void find_targets(const Merge& merge, const Entries::Id* recalled) noexcept;
  void find_rest(const uint64_t* keys, size_t count, Entries::Id* ids) const noexcept;
  size_t plan_arrivals(const uint64_t* keys, size_t count, const Step* step) noexcept;
  void fill_rows(const Part& part, const Entries::Id* ids, size_t begin, size_t end) const noexcept;
  void reset_slots(float* row) const noexcept;

  const TableSettings settings_;
  Crew* const crew_;
  const size_t row_floats_;
  Entries entries_;
  Lookups lookups_;
  uint64_t version_ = 0;
  size_t bytes_wanted_ = 0;

  // For the change being made.
  Array<Entries::Id> found_;
  Array<Entries::Arrival> arrivals_;
  size_t arrived_ = 0;
  Array<float*> targets_;
};

}  // namespace stepwire
