/* Uses each of the library's four parts from C99, and prints what came of it. */
#include <stdio.h>
#include <stdlib.h>
#include <stepwire/stepwire.h>
#include <stepwire/store.h>

static stepwire_error error;

static void check(stepwire_status status) {
  if (status == STEPWIRE_OK) return;
  printf("%s: %s\n", stepwire_status_name(status), error.message);
  exit(1);
}

static int apply(void* table, const stepwire_step* step, stepwire_error* failure) {
  return stepwire_table_apply(table, step->keys, step->header.rows, step->grads,
                              step->header.learning_rate, failure);
}

int main(void) {
  stepwire_header header = STEPWIRE_HEADER_DEFAULTS;
  stepwire_table_options options = {.size = sizeof options};
  stepwire_coordinator* coordinator;
  stepwire_listener* listener;
  stepwire_table* table;
  uint64_t key = 7, payload[9];
  float grad = 2, row;
  int64_t committed;
  size_t size;

  header.session = header.dim = header.rows = 1;
  header.learning_rate = 0.5;
  check(stepwire_pack(&header, &key, &grad, payload, sizeof payload, &size, &error));
  check(stepwire_table_defaults(1, STEPWIRE_SGD, &options, &error));
  options.initializer = STEPWIRE_CONSTANT;
  check(stepwire_table_create("items", &options, &table, &error));
  check(stepwire_coordinator_create(NULL, &coordinator, &error));
  check(stepwire_exchange(coordinator, "items", payload, size, apply, table, &committed, &error));
  check(stepwire_table_pull(table, &key, 1, 0, &row, &error));
  printf("%s: step %d left %g\n", stepwire_version(), (int)committed, row);
  stepwire_coordinator_destroy(coordinator);
  stepwire_table_destroy(table);

  /* No machine that runs the tests has an RDMA device, so this fails. */
  check(stepwire_listen("rdma://127.0.0.1:0", NULL, &listener, &error));
  stepwire_listener_close(listener);
  return 0;
}
