/* A store in plain C that fails in every way that it can, and whenever it finds the GIL held. */
#include <Python.h>
#include <stepwire/store.h>
#include <string.h>

static int closed;

static int fail(char* error, const char* cause) {
  strcpy(error, cause);
  return 1;
}

static int open_table(void* context, const char* name, uint32_t dim, const char* settings,
                      void** table, int64_t* clock, char* error) {
  if (PyGILState_Check()) return fail(error, "the GIL is held");
  if (strcmp(name, "réfused") == 0) return fail(error, settings);
  *table = context;
  *clock = strcmp(name, "backwards") == 0 ? -1 : 7;
  return 0;
}

static int pull(void* table, const uint64_t* keys, size_t count, int initial, float* rows,
                char* error) {
  if (PyGILState_Check()) return fail(error, "the GIL is held");
  if ((uintptr_t)rows % sizeof(float)) return fail(error, "the rows are not aligned");
  if (keys[0] == 13) return 1;
  for (size_t i = 0; i < count; ++i) rows[i] = keys[i] + 0.5f * initial;
  return 0;
}

static int apply(void* table, const uint64_t* keys, size_t count, const float* grads, int64_t step,
                 float learning_rate, char* error) {
  if (PyGILState_Check()) return fail(error, "the GIL is held");
  if (count) memset(error, 0xFF, STEPWIRE_STORE_ERROR_BYTES); /* Not UTF-8, and with no end. */
  return count != 0;
}

static void close_table(void* table) { ++*(int*)table; }

static stepwire_store store = {
    STEPWIRE_STORE_VERSION, &closed, open_table, pull, apply, close_table};

PyObject* capsule(void) { return PyCapsule_New(&store, STEPWIRE_STORE_CAPSULE, NULL); }
int tables_closed(void) { return closed; }
