/* Your own storage behind a stepwire server, called without the GIL.
 *
 * Fill in a stepwire_store, wrap a pointer to it in a PyCapsule named STEPWIRE_STORE_CAPSULE, and
 * pass that as stepwire.Server(store=...). It must stay valid for as long as the capsule lives.
 *
 * Calls come from one thread at a time, so they need no locks, and should be quick. Every
 * pointer argument is borrowed for the call. No exception may leave a call. One that fails returns
 * a non-zero value and writes the cause to `error`, as UTF-8 ending in a NUL. */
#ifndef STEPWIRE_STORE_H
#define STEPWIRE_STORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define STEPWIRE_STORE_VERSION 1
#define STEPWIRE_STORE_VERSION_2 2
#define STEPWIRE_STORE_CAPSULE "stepwire.store"
#define STEPWIRE_STORE_ERROR_BYTES 512

typedef struct stepwire_store {
  uint32_t version; /* STEPWIRE_STORE_VERSION */
  void* context;    /* Yours; passed to open. */

  /* Opens a table, once. `settings` is what the client asked for, as a JSON object. Sets `*table`
   * for the other calls, and `*clock` to the number of steps that the table already has. */
  int (*open)(void* context, const char* name, uint32_t dim, const char* settings, void** table,
              int64_t* clock, char* error);

  /* Writes `dim` floats for each key. A key that is absent gives the row that it would start with
   * if `initial` is set, and zeros if not. It must change nothing. */
  int (*pull)(void* table, const uint64_t* keys, size_t count, int initial, float* rows,
              char* error);

  /* Applies one step: unique keys, with their summed and divided gradients. Called once for each
   * step, in order, for empty ones too. `step` is the table's clock before it. */
  int (*apply)(void* table, const uint64_t* keys, size_t count, const float* grads, int64_t step,
               float learning_rate, char* error);

  /* The server has stopped, and will not use the table again. */
  void (*close)(void* table);
} stepwire_store;

/* Takes one table's name and state from list_tables. Both are copied before it returns. */
typedef void stepwire_store_visitor(void* server, const char* name, const void* state, size_t size);

/* A store that offers more. Set `base.version` to STEPWIRE_STORE_VERSION_2, put a pointer to this
 * struct in the capsule, and set the operations that you do not offer to NULL. */
typedef struct stepwire_store_2 {
  stepwire_store base;

  /* Gives unique keys these rows, with fresh slots. Unless `replace` is set, a row that is there
   * stays as it is. */
  int (*assign)(void* table, const uint64_t* keys, size_t count, const float* rows, int replace,
                char* error);

  /* Forgets keys, which may be absent or repeated. */
  int (*erase)(void* table, const uint64_t* keys, size_t count, char* error);

  /* Tells how many keys have been assigned or stepped, and not erased since. */
  int (*count_rows)(void* table, uint64_t* count, char* error);

  /* With the next two calls a job carries on when its server is restarted. Set both or neither.
   * save_state keeps a table's state in place of the last, as durably as apply keeps a step.
   * list_tables calls `visit`, with `server`, for each table that has a state. */
  int (*save_state)(void* context, const char* name, const void* state, size_t size, char* error);
  int (*list_tables)(void* context, stepwire_store_visitor* visit, void* server, char* error);
} stepwire_store_2;

#ifdef __cplusplus
}
#endif

#endif
