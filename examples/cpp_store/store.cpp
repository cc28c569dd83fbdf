// Momentum SGD in C++ containers, as a Python extension module that exports one capsule.
#include <Python.h>
#include <stepwire/store.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <unordered_map>
#include <vector>

namespace {

constexpr float kMomentum = 0.5f;
constexpr size_t kRowsMax = 1'000'000;

struct Table {
  size_t dim;
  std::unordered_map<uint64_t, std::vector<float>> rows;  // Weights, then their velocity.
};

// No exception may cross into the server: it becomes a message and a non-zero result.
template <class Work>
int guarded(char* error, Work work) {
  try {
    work();
    return 0;
  } catch (const std::exception& failure) {
    std::snprintf(error, STEPWIRE_STORE_ERROR_BYTES, "%s", failure.what());
    return 1;
  }
}

int open_table(void*, const char*, uint32_t dim, const char*, void** table, int64_t* clock,
               char* error) {
  *clock = 0;
  return guarded(error, [&] { *table = new Table{dim, {}}; });
}

// Rows start at zero, so an absent key reads the same whether or not its initial row is wanted.
int pull(void* handle, const uint64_t* keys, size_t count, int, float* out, char*) {
  const Table& table = *static_cast<Table*>(handle);
  for (size_t i = 0; i < count; ++i, out += table.dim) {
    const auto found = table.rows.find(keys[i]);
    if (found == table.rows.end()) {
      std::fill_n(out, table.dim, 0.0f);
    } else {
      std::copy_n(found->second.data(), table.dim, out);
    }
  }
  return 0;
}

int apply(void* handle, const uint64_t* keys, size_t count, const float* grads, int64_t,
          float learning_rate, char* error) {
  Table& table = *static_cast<Table*>(handle);
  return guarded(error, [&] {
    const size_t added =
        std::count_if(keys, keys + count, [&](uint64_t key) { return !table.rows.count(key); });
    if (table.rows.size() + added > kRowsMax) throw std::length_error("the table is full");
    for (size_t i = 0; i < count; ++i, grads += table.dim) {
      float* weights = table.rows.try_emplace(keys[i], 2 * table.dim).first->second.data();
      float* velocity = weights + table.dim;
      for (size_t j = 0; j < table.dim; ++j) {
        velocity[j] = kMomentum * velocity[j] + grads[j];
        weights[j] -= learning_rate * velocity[j];
      }
    }
  });
}

void close_table(void* handle) { delete static_cast<Table*>(handle); }

stepwire_store store = {STEPWIRE_STORE_VERSION, nullptr, open_table, pull, apply, close_table};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "momentum_store", nullptr, -1};

}  // namespace

PyMODINIT_FUNC PyInit_momentum_store() {
  PyObject* module = PyModule_Create(&definition);
  PyObject* capsule = PyCapsule_New(&store, STEPWIRE_STORE_CAPSULE, nullptr);
  if (!module || PyModule_AddObjectRef(module, "store", capsule) < 0) Py_CLEAR(module);
  Py_XDECREF(capsule);
  return module;
}
