/* A store of version 2: one table, whose keys are below 8 and whose rows have one float. */
#include <Python.h>
#include <stepwire/store.h>
#include <string.h>

static float rows[8];
static int present[8];
static int64_t steps;
static char name[256], state[1 << 16];
static size_t state_size;

static int open_table(void* context, const char* its_name, uint32_t dim, const char* settings,
                      void** table, int64_t* clock, char* error) {
  *clock = steps;
  return 0;
}

static int pull(void* table, const uint64_t* keys, size_t count, int initial, float* out,
                char* error) {
  for (size_t i = 0; i < count; ++i) out[i] = rows[keys[i]];
  return 0;
}

static int apply(void* table, const uint64_t* keys, size_t count, const float* grads, int64_t step,
                 float learning_rate, char* error) {
  for (size_t i = 0; i < count; ++i) {
    rows[keys[i]] -= learning_rate * grads[i];
    present[keys[i]] = 1;
  }
  steps = step + 1;
  return 0;
}

static void close_table(void* table) {}

static int assign(void* table, const uint64_t* keys, size_t count, const float* given, int replace,
                  char* error) {
  for (size_t i = 0; i < count; ++i) {
    if (keys[i] >= 8) return strcpy(error, "no such key"), 1;
    if (replace || !present[keys[i]]) rows[keys[i]] = given[i];
    present[keys[i]] = 1;
  }
  return PyGILState_Check();
}

static int erase(void* table, const uint64_t* keys, size_t count, char* error) {
  for (size_t i = 0; i < count; ++i) rows[keys[i]] = present[keys[i]] = 0;
  return PyGILState_Check();
}

static int count_rows(void* table, uint64_t* count, char* error) {
  *count = 0;
  for (size_t key = 0; key < 8; ++key) *count += present[key];
  return PyGILState_Check();
}

static int save_state(void* context, const char* its_name, const void* bytes, size_t size,
                      char* error) {
  strcpy(name, its_name);
  memcpy(state, bytes, state_size = size);
  return PyGILState_Check();
}

static int list_tables(void* context, stepwire_store_visitor* visit, void* server, char* error) {
  if (state_size) visit(server, name, state, state_size);
  return PyGILState_Check();
}

static stepwire_store_2 store = {
    {STEPWIRE_STORE_VERSION_2, NULL, open_table, pull, apply, close_table},
    assign,
    erase,
    count_rows,
    save_state,
    list_tables};

PyObject* capsule(void) { return PyCapsule_New(&store, STEPWIRE_STORE_CAPSULE, NULL); }
