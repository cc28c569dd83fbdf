// The table with no server around it, on one thread: each step merges its rows and applies them.
//
// Arguments: sgd|adagrad DIM ROWS STEPS LR EPS, in a folder with the raw arrays `table`, `keys`
// (one for each of its rows), `batches` (keys) and `grads`. It leaves its result in `table`, and
// prints each step's seconds.
#include <string>

#include "native_bench.hpp"
#include "table/table.hpp"

int main(int, char** arguments) {
  using namespace stepwire;
  const uint32_t dim = std::stoul(arguments[2]);
  const size_t rows = std::stoul(arguments[3]), steps = std::stoul(arguments[4]);
  const float rate = std::stof(arguments[5]);
  TableSettings settings{dim, {}, {}, {1, 1, 0}, 0};
  settings.optimizer.eps = std::stof(arguments[6]);
  if (std::string(arguments[1]) == "adagrad") settings.optimizer.kind = OptimizerKind::kAdagrad;

  Crew alone;
  Budget budget;
  Table table(settings, 0, &alone, &budget);
  const auto weights = bench::read<float>("table"), grads = bench::read<float>("grads");
  const auto keys = bench::read<uint64_t>("keys"), batches = bench::read<uint64_t>("batches");
  if (!table.assign(keys.data(), weights.data(), keys.size(), true)) return 1;

  // The merge sums in place, so each step needs the gradients anew. That is timed too.
  const auto held = bench::allocate<float>(grads.size());
  Merge merge;
  bench::print_times(steps, [&](size_t step) {
    std::ranges::copy(grads, held.data());
    const Rows chunk{&batches[step * rows % batches.size()], held.data(), rows};
    if (merge.run({&chunk, 1}, dim) != MergeResult::kMerged) std::exit(1);
    if (!table.apply(merge, {static_cast<int64_t>(step), rate, 1})) std::exit(1);
  });

  std::vector<Entries::Id> ids(keys.size());
  table.locate(keys.data(), keys.size(), false, ids.data());
  table.gather(keys.data(), ids.data(), keys.size(), false,
               reinterpret_cast<char*>(weights.data()));
  bench::write("table", weights);
}
