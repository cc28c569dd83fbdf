// The table as libstepwire offers it, on one thread: each step merges its rows and applies them.
//
// Arguments: sgd|adagrad DIM ROWS STEPS LR EPS, in a folder with the raw arrays `table`, `keys`
// (one for each of its rows), `batches` (keys) and `grads`. It leaves its result in `table`, and
// prints each step's seconds.
#include <stepwire/stepwire.hpp>
#include <string>

#include "native_bench.hpp"

int main(int, char** arguments) {
  const bool is_adagrad = std::string(arguments[1]) == "adagrad";
  const uint32_t dim = std::stoul(arguments[2]);
  const size_t rows = std::stoul(arguments[3]), steps = std::stoul(arguments[4]);
  const float rate = std::stof(arguments[5]);
  auto options = stepwire::table_options(dim, is_adagrad ? STEPWIRE_ADAGRAD : STEPWIRE_SGD);
  if (is_adagrad) options.eps = std::stod(arguments[6]);

  stepwire::Table table("alone", options);
  const auto weights = bench::read<float>("table"), grads = bench::read<float>("grads");
  const auto keys = bench::read<uint64_t>("keys"), batches = bench::read<uint64_t>("batches");
  table.assign(keys.data(), keys.size(), weights.data());
  bench::print_times(steps, [&](size_t step) {
    table.apply(&batches[step * rows % batches.size()], rows, grads.data(), rate);
  });
  table.pull(keys.data(), keys.size(), false, weights.data());
  bench::write("table", weights);
}
