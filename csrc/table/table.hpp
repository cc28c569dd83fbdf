#pragma once

#include "base/crew.hpp"
#include "kernels/kernels.hpp"
#include "merge/merge.hpp"
#include "table/digest.hpp"
#include "table/index.hpp"
#include "table/slabs.hpp"

namespace stepwire {

struct TableSettings {
  uint32_t dim;
  Optimizer optimizer;
  Initializer initializer;
};

// Maps 64-bit keys to rows, and grows as keys appear. One thread uses it, the owner of
// its crew; others may call digest() as long as that one changes nothing.
class Table {
 public:
  // `crew` must outlive the table.
  Table(const TableSettings& settings, Crew* crew) noexcept;

  // Writes `dim` floats for each key to `out`, which need not be aligned. An absent key gives its
  // initial row or zeros.
  void pull(const uint64_t* keys, size_t count, bool initial, char* out) const noexcept;
  // False, with nothing changed, when memory is short.
  [[nodiscard]] bool apply(const Merge& merge, const Step& step) noexcept;

  size_t size() const noexcept { return rows_.size(); }
  size_t bytes() const noexcept { return rows_.bytes() + index_.bytes(); }
  Digest digest() const noexcept;

 private:
  void pull_batch(const uint64_t* keys, size_t count, bool initial, char* out) const noexcept;
  bool create_absent(const uint64_t* keys, size_t count) noexcept;
  void initialize(uint64_t key, float* row) const noexcept;

  const TableSettings settings_;
  Crew* const crew_;
  const size_t row_floats_;
  Index index_;
  Slabs rows_;

  // For the step being applied.
  Array<uint32_t> found_;
  Array<uint32_t> absent_;  // Positions in found_.
  Array<float*> targets_;
};

}  // namespace stepwire
