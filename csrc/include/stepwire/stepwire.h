/* libstepwire: the codec, messages, coordinator and table of stepwire, for any server to link.
 * Each of the four can be used without the others. `stepwire config --cflags --libs` prints what a
 * compiler needs, and <stepwire/stepwire.hpp> wraps this header for C++17.
 *
 * These rules hold for every call:
 * - One that can fail returns a status, and writes what happened and what to do into `error`,
 *   which may be NULL. A null pointer or an impossible size is STEPWIRE_BAD_ARGUMENT.
 * - Arguments are borrowed until the call returns, unless its comment says otherwise.
 * - `seconds` is the longest that it may wait: 0 for not at all, INFINITY for no limit.
 * - A struct of options starts with its size. Zero it, set `size` to its sizeof, and set the fields
 *   that you need. Later releases only add fields at the end, where zero keeps the old behaviour.
 * - A call that frees a handle accepts NULL. No other call may be using that handle.
 * - The library starts no thread, and installs no signal handler unless an option asks for it.
 * - A forked child cannot use its parent's listeners and connections (STEPWIRE_FORKED). Their
 *   descriptors are closed in the child, so that it cannot keep a dead parent's connections open.
 *
 * A program built against this header runs with every later release of the library. */
#ifndef STEPWIRE_STEPWIRE_H
#define STEPWIRE_STEPWIRE_H

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Statuses, and the log ---- */

/* The numbers and meanings are those of docs/reference/troubleshooting.md. A peer's refusal may
 * bring others. */
typedef int stepwire_status;
enum {
  STEPWIRE_OK = 0,
  STEPWIRE_TRUNCATED = 1,
  STEPWIRE_BAD_HEADER = 2,
  STEPWIRE_BAD_SIZE = 3,
  STEPWIRE_UNKNOWN_SESSION = 4,
  STEPWIRE_CONFIG_MISMATCH = 5,
  STEPWIRE_SESSION_FAILED = 6,
  STEPWIRE_UNCOMMITTED_CLOSE = 7,
  STEPWIRE_OUT_OF_ORDER = 8,
  STEPWIRE_CHUNK_COUNT_CHANGED = 9,
  STEPWIRE_CONFLICTING_RETRY = 10,
  STEPWIRE_APPLY_FAILED = 11,
  STEPWIRE_SESSION_ENDED = 12,
  STEPWIRE_NOT_FINITE = 13,
  STEPWIRE_LIMIT_EXCEEDED = 14,
  STEPWIRE_OUT_OF_MEMORY = 15,
  STEPWIRE_FENCED = 17,
  STEPWIRE_BAD_FRAME = 21,
  STEPWIRE_BAD_REQUEST = 22,
  STEPWIRE_UNSUPPORTED = 23,
  STEPWIRE_UNAUTHORIZED = 24,
  STEPWIRE_INTERNAL = 25,
  STEPWIRE_TIMEOUT = 100,
  STEPWIRE_UNREACHABLE = 101,
  STEPWIRE_CLOSED = 103,
  STEPWIRE_FORKED = 104,
  STEPWIRE_ADDRESS_IN_USE = 105,
  STEPWIRE_CANNOT_LISTEN = 106,
  STEPWIRE_SHM_FULL = 107,
  STEPWIRE_MEMLOCK_LIMIT = 108,
  STEPWIRE_TRANSPORT_UNAVAILABLE = 109,
  STEPWIRE_BAD_ARGUMENT = 110
};

/* UTF-8 that ends in a NUL. A call that succeeds leaves it as it was. */
typedef struct stepwire_error {
  char message[1024];
} stepwire_error;

/* The stable name of a status, such as "out_of_order". Never NULL. */
const char* stepwire_status_name(stepwire_status status);

/* The library's release, such as "0.1.0". */
const char* stepwire_version(void);

enum { STEPWIRE_LOG_INFO = 20, STEPWIRE_LOG_WARNING = 30, STEPWIRE_LOG_ERROR = 40 };
typedef void stepwire_logger(void* context, int level, const char* message);

/* Sets who hears of what no call can return, such as a refused stranger or an RDMA port that goes
 * down. `logger` runs inside the call that notices, on any thread, and must not call the library.
 * There is one for the process, and by default (NULL) nothing is logged. */
void stepwire_set_logger(stepwire_logger* logger, void* context);

/* ---- The codec ---- */

enum { STEPWIRE_SUBMIT = 0, STEPWIRE_QUERY = 1, STEPWIRE_CLOSE = 2, STEPWIRE_ABORT = 3 };

/* A version 1 payload is this header, `rows` keys, and `rows * dim` gradients. The struct lies in
 * memory as its 56 bytes do on the wire, so stepwire_send can send the three without packing. */
typedef struct stepwire_header {
  uint64_t session;    /* Not 0. A new job needs a new one. */
  int64_t step;        /* From 0 in each session. */
  uint32_t rank;       /* Less than `world`. */
  uint32_t world;      /* The number of ranks, 1 to 65,536. */
  uint32_t dim;        /* 1 to 65,536. */
  uint32_t rows;       /* 0, except in a submit. */
  uint32_t chunk;      /* Less than `chunks`. */
  uint32_t chunks;     /* How many payloads this rank cuts this step into, 1 to 1,048,576. */
  uint32_t kind;       /* STEPWIRE_SUBMIT, _QUERY, _CLOSE or _ABORT. */
  float learning_rate; /* Finite, and not negative. */
  uint32_t divisor;    /* `world` for the ranks' mean, or 1 for their sum. */
  uint32_t version;    /* 1. */
} stepwire_header;

/* Initializes a header, which then needs its `session` and `dim`. */
#define STEPWIRE_HEADER_DEFAULTS {0, 0, 0, 1, 0, 0, 0, 1, STEPWIRE_SUBMIT, 0.01f, 1, 1}

/* Writes the payload to `out`, and its length to `*size`. With NULL for `out` it only checks the
 * header and gives the length. `keys` and `grads` may be NULL if `header->rows` is 0. */
stepwire_status stepwire_pack(const stepwire_header* header, const uint64_t* keys,
                              const float* grads, void* out, size_t capacity, size_t* size,
                              stepwire_error* error);

/* STEPWIRE_OK, STEPWIRE_TRUNCATED, STEPWIRE_BAD_HEADER or STEPWIRE_BAD_SIZE. */
stepwire_status stepwire_check(const void* payload, size_t size, stepwire_error* error);

/* Checks a payload, and gives its header and pointers into it. `keys` and `grads` may be NULL. If
 * either is not, `payload` must start on an 8-byte boundary, as a received message does. */
stepwire_status stepwire_unpack(const void* payload, size_t size, stepwire_header* header,
                                const uint64_t** keys, const float** grads, stepwire_error* error);

/* ---- Messages, over shm://NAME, tcp://HOST:PORT and rdma://HOST:PORT ---- */

typedef struct stepwire_listener stepwire_listener;
typedef struct stepwire_connection stepwire_connection;

typedef struct stepwire_listen_options {
  size_t size;
  /* What a peer must prove that it knows. NULL takes STEPWIRE_TOKEN from the environment. */
  const char* token;
  /* The host to put in the listener's URL, if not the one listened on. */
  const char* advertise;
  /* The longest message in either direction: 64 KiB to 4 GiB - 1, or 0 for 256 MiB. */
  uint64_t message_bytes;
  /* An address that other machines can reach needs a token, and without one the others admit only
   * this process's user. With no token, this admits everyone. */
  int insecure;
  /* Installs a SIGBUS handler, so that a shm:// peer that shrinks its segment only loses its own
   * connection. Any other SIGBUS goes to the handler that was there before. */
  int catch_sigbus;
} stepwire_listen_options;

/* `options` may be NULL. Port 0 picks a free port. */
stepwire_status stepwire_listen(const char* url, const stepwire_listen_options* options,
                                stepwire_listener** listener, stepwire_error* error);

/* What a peer would dial, with the real port. It lasts as long as the listener. NULL for NULL. */
const char* stepwire_listener_url(const stepwire_listener* listener);

/* A descriptor for your own poll or epoll, without EPOLLET. While it is readable, call
 * stepwire_accept with 0 seconds. It stays the listener's. -1 for NULL. */
int stepwire_listener_fd(const stepwire_listener* listener);

/* Gives the next peer that has been admitted, or STEPWIRE_TIMEOUT. Peers are greeted only
 * inside this call, side by side, so a silent stranger holds up nobody. Any thread may call it. */
stepwire_status stepwire_accept(stepwire_listener* listener, double seconds,
                                stepwire_connection** connection, stepwire_error* error);

/* Frees the address. Connections that were accepted go on. */
void stepwire_listener_close(stepwire_listener* listener);

typedef struct stepwire_dial_options {
  size_t size;
  /* What both sides must prove that they know. NULL takes STEPWIRE_TOKEN from the environment. */
  const char* token;
} stepwire_dial_options;

/* Tries until a listener accepts, or else gives STEPWIRE_UNREACHABLE. `options` may be NULL. The
 * first attempt gets 0.2 s, however small `seconds` is. The lookup of a host's name can take longer
 * still, since the system's resolver has no timeout. */
stepwire_status stepwire_dial(const char* url, const stepwire_dial_options* options, double seconds,
                              stepwire_connection** connection, stepwire_error* error);

/* Sends the buffers as one message. Messages arrive whole and in order. Any thread may send, also
 * while another receives.
 *
 * After STEPWIRE_TIMEOUT the message is still on its way, so do not send it again: the rest has
 * been copied, and goes out during later calls on the connection. A loop that must not wait passes
 * 0 seconds, and takes that status for success. Once more than `message_bytes` wait like this,
 * further messages are refused with STEPWIRE_LIMIT_EXCEEDED. */
stepwire_status stepwire_send(stepwire_connection* connection, const struct iovec* buffers,
                              size_t count, double seconds, stepwire_error* error);

/* Waits until the transport has taken every message that was sent. */
stepwire_status stepwire_flush(stepwire_connection* connection, double seconds,
                               stepwire_error* error);

/* Gives the next message, aligned to 64 bytes. It is yours to read and change until the next
 * stepwire_receive on the connection, so one thread receives at a time. STEPWIRE_TIMEOUT loses
 * nothing. STEPWIRE_CLOSED follows the last message of a peer that has closed or died. */
stepwire_status stepwire_receive(stepwire_connection* connection, double seconds, void** message,
                                 size_t* size, stepwire_error* error);

/* The next three calls save the copies over shm://, for a message of up to half of `ring_bytes`,
 * less 32. Otherwise they use buffers of their own, so a program need not care. Their memory has
 * any alignment.
 *
 * stepwire_claim gives room to write a message in. It waits up to `seconds` for room in the ring,
 * and then takes a buffer. No other message may be sent until stepwire_send_claimed has sent that
 * one, as stepwire_send would. */
stepwire_status stepwire_claim(stepwire_connection* connection, size_t size, double seconds,
                               void** room, stepwire_error* error);
stepwire_status stepwire_send_claimed(stepwire_connection* connection, double seconds,
                                      stepwire_error* error);

/* Receives as stepwire_receive does, but a message that was written in place is read there. Its
 * sender can still change it, so copy whatever you check before you rely on it. */
stepwire_status stepwire_receive_in_place(stepwire_connection* connection, double seconds,
                                          const void** message, size_t* size,
                                          stepwire_error* error);

/* A descriptor for your own poll or epoll, without EPOLLET. While it is readable, call
 * stepwire_receive with 0 seconds: a message or the end has come, or waiting bytes can go out. It
 * stays the connection's, and is made by the first call. */
stepwire_status stepwire_connection_fd(stepwire_connection* connection, int* fd,
                                       stepwire_error* error);

/* Gives the messages that were sent up to `seconds` to leave, and frees the connection. */
void stepwire_connection_close(stepwire_connection* connection, double seconds);

/* ---- The coordinator: each step is applied once, in order. Any thread may use it. ---- */

typedef struct stepwire_coordinator stepwire_coordinator;

typedef struct stepwire_coordinator_options {
  size_t size;
  uint64_t held_bytes; /* Caps the chunks that a table holds for one step. 0 means 4 GiB. */
} stepwire_coordinator_options;

/* A step that every rank has sent in full. It is valid until `apply` returns. */
typedef struct stepwire_step {
  const char* table;
  const uint64_t* keys; /* `header.rows` unique keys. */
  const float* grads;   /* `header.dim` for each key: summed over the ranks, and divided. */
  stepwire_header header;
} stepwire_step;

/* Returns 0 once the step is in your storage. Anything else fails the session, with the message
 * that you wrote to `error`, and the step is never tried again. No exception may leave it. */
typedef int stepwire_apply(void* context, const stepwire_step* step, stepwire_error* error);

/* `options` may be NULL. */
stepwire_status stepwire_coordinator_create(const stepwire_coordinator_options* options,
                                            stepwire_coordinator** coordinator,
                                            stepwire_error* error);
void stepwire_coordinator_destroy(stepwire_coordinator* coordinator);

/* Takes one payload for the named table, and sets `*committed` to the last step that has been
 * applied, or -1. It never waits for another rank, and a payload that comes twice counts once.
 *
 * If the payload completes a step, `apply` runs before this returns, for a step with no keys too.
 * Calls for one table take turns, so `apply` may call the coordinator for other tables only, and
 * all threads must nest tables in the same order.
 *
 * Each name that is given here takes about 4 KiB for good, so check one that comes from a peer. */
stepwire_status stepwire_exchange(stepwire_coordinator* coordinator, const char* table,
                                  const void* payload, size_t size, stepwire_apply* apply,
                                  void* context, int64_t* committed, stepwire_error* error);

/* Fails a session, as when one of its ranks has gone. The others then get STEPWIRE_SESSION_FAILED,
 * with `cause` in the message. One that has not started can then never start. It does nothing to
 * a session that has ended or failed already. */
stepwire_status stepwire_coordinator_fail(stepwire_coordinator* coordinator, const char* table,
                                          uint64_t session, const char* cause,
                                          stepwire_error* error);

/* Waits until `step` has been applied, and sets `*committed` as stepwire_exchange does. Otherwise
 * it gives STEPWIRE_TIMEOUT and names the awaited ranks, or says that the session is over. To park
 * a reply, keep its step, and ask with 0 seconds whenever the descriptor below is readable. */
stepwire_status stepwire_coordinator_wait(stepwire_coordinator* coordinator, const char* table,
                                          uint64_t session, int64_t step, double seconds,
                                          int64_t* committed, stepwire_error* error);

/* An eventfd that becomes readable when any step is applied, or any session ends or fails. Read
 * its 8 bytes, and then ask. It stays the coordinator's, and is made by the first call. */
stepwire_status stepwire_coordinator_fd(stepwire_coordinator* coordinator, int* fd,
                                        stepwire_error* error);

/* ---- The table: 64-bit keys to rows of floats. Calls from several threads take turns. ---- */

typedef struct stepwire_table stepwire_table;

/* docs/reference/tables.md defines these, and the fields below, under their names in Python. */
enum {
  STEPWIRE_SGD = 0,
  STEPWIRE_ADAGRAD = 1,
  STEPWIRE_ROWWISE_ADAGRAD = 2,
  STEPWIRE_ADAM = 3,
  STEPWIRE_GROUP_ADAGRAD = 4,
  STEPWIRE_GROUP_ADAM = 5,
  STEPWIRE_ADAMW = 6,
  STEPWIRE_FTRL = 7, /* FTRL's beta is given as `eps`. */
  STEPWIRE_ADAM_LATE_EPS = 8
};
enum { STEPWIRE_CONSTANT = 0, STEPWIRE_UNIFORM = 1, STEPWIRE_NORMAL = 2 };

/* A field that the optimizer or initializer does not have must be 0, but `std` is ignored. */
typedef struct stepwire_table_options {
  size_t size;
  uint32_t dim;
  uint32_t optimizer;
  double initial_accumulator, eps, beta1, beta2, l1, l2, l21;

  uint32_t initializer;
  uint32_t evict_after; /* A row that no step has carried for so many steps goes. 0: never. */
  double value;         /* STEPWIRE_CONSTANT gives this value. */
  double low, high;     /* STEPWIRE_UNIFORM draws between these. */
  double std;           /* STEPWIRE_NORMAL draws with this deviation. */
  uint64_t seed;

  uint64_t min_count; /* A key gets its row in the n-th step that carries it. 0: in the first. */
  double probability; /* A key gets its row with this chance, in each such step. 0: at once. */
  uint64_t probability_seed;

  uint64_t max_memory; /* A change that needs more bytes is refused. 0: no limit. */
  double weight_decay;
} stepwire_table_options;

/* Sets every field after `size` as Python does for a table with this dim and optimizer. */
stepwire_status stepwire_table_defaults(uint32_t dim, uint32_t optimizer,
                                        stepwire_table_options* options, stepwire_error* error);

/* Initial rows depend on the name. With the same name, options and steps, the table has the same
 * bits as one in `stepwire serve`. */
stepwire_status stepwire_table_create(const char* name, const stepwire_table_options* options,
                                      stepwire_table** table, stepwire_error* error);
void stepwire_table_destroy(stepwire_table* table);

/* Writes `dim` floats for each key, and changes nothing. A key that is absent gives the row that it
 * would start with if `initial` is set, as training needs, and zeros if not. */
stepwire_status stepwire_table_pull(stepwire_table* table, const uint64_t* keys, size_t count,
                                    int initial, float* rows, stepwire_error* error);

/* Runs the optimizer for one step, with `dim` gradients for each key. Those of a repeated key are
 * summed. Pass empty steps too, since Adam and eviction count them. A step that is refused, with
 * STEPWIRE_NOT_FINITE or STEPWIRE_OUT_OF_MEMORY, changes nothing. */
stepwire_status stepwire_table_apply(stepwire_table* table, const uint64_t* keys, size_t count,
                                     const float* grads, float learning_rate,
                                     stepwire_error* error);

/* Gives the keys these rows, with fresh optimizer slots. Of a repeated key the last row counts.
 * Unless `replace` is set, a key that has a row keeps it. A refusal changes nothing. */
stepwire_status stepwire_table_assign(stepwire_table* table, const uint64_t* keys, size_t count,
                                      const float* rows, int replace, stepwire_error* error);

/* Forgets the keys, which may be absent or repeated. */
stepwire_status stepwire_table_delete(stepwire_table* table, const uint64_t* keys, size_t count,
                                      stepwire_error* error);

/* How many keys have a row. */
stepwire_status stepwire_table_rows(stepwire_table* table, uint64_t* rows, stepwire_error* error);

/* Writes what `table.digest()` gives in Python: 32 hex digits, and a NUL. */
stepwire_status stepwire_table_digest(stepwire_table* table, char digest[33],
                                      stepwire_error* error);

#ifdef __cplusplus
}
#endif

#endif
