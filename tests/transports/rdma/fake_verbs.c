// A stand-in for libibverbs, loaded with LD_PRELOAD, for the set-up and errors of cards that
// soft-RoCE does not resemble. Its queue pairs are all in one process, joined by memcpy.
//
// FAKE_CARDS lists the cards as KIND_NUMBER. Each kind has one trait that rdma-core documents:
//   roce       has the address 127.0.0.1        elsewhere  has another address
//   down       is `elsewhere`, unplugged        dead       cannot be queried
//   ib         is InfiniBand                    grh        is InfiniBand that requires a GRH
//   iwarp      is connected only by rdma_cm     efa        has no reliable connections
//   erdma      refuses a post of over 96 bytes inline, whatever it has granted
//   narrow     grants only 32 bytes inline
#define _GNU_SOURCE
#include <errno.h>
#include <ifaddrs.h>
#include <infiniband/verbs.h>
#include <net/if_arp.h>
#include <netinet/in.h>
#include <netpacket/packet.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#undef ibv_query_port
#undef ibv_reg_mr

#define IS(device, kind) (!strncmp((device)->name, kind "_", sizeof kind))
#define LOCKED(what) (pthread_mutex_lock(&lock), (what), pthread_mutex_unlock(&lock))
enum { CARDS_MAX = 32, COMPLETIONS_MAX = 256, PAIRS_MAX = 1 << 16, REGIONS_MAX = 1 << 16 };

struct completions {
  struct ibv_cq cq;
  struct ibv_wc ring[COMPLETIONS_MAX];
  unsigned head, tail, armed;
};

struct pair {
  struct ibv_qp qp;
  unsigned peer, has_grh, has_failed;
  int receives;
};

// A place is a region that is not known by its real address.
struct region {
  struct ibv_mr mr;
  uint64_t iova;
  unsigned access, is_place;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_device cards[CARDS_MAX], *card_list[CARDS_MAX + 1];
static struct pair* pairs[PAIRS_MAX];
static struct region* regions[REGIONS_MAX];
static unsigned pair_count, region_count;
static int event_writer;

// What tests read. The arrays are indexed by queue pair number, which starts at 1.
int fake_opens, fake_contexts, fake_refused_posts, fake_strict_regions, fake_unacknowledged;
int fake_card[PAIRS_MAX], fake_traffic_class[PAIRS_MAX], fake_service_level[PAIRS_MAX];
int fake_pkey_index[PAIRS_MAX];
int fake_open_bytes, fake_placed_bytes;  // The bytes that places have now, and have been sent.
// What tests set.
int fake_contexts_max = 1000, fake_next_status, fake_ipoib_card = -1, fake_cannot_pin;

// Has the context that was opened last report an event.
void fake_event(int type) {
  if (write(event_writer, &type, sizeof type) < 0) abort();
}

static int is_infiniband(struct ibv_device* card) { return IS(card, "ib") || IS(card, "grh"); }

// The data path.

static void complete(struct ibv_cq* cq, struct ibv_wc completion) {
  struct completions* queue = (struct completions*)cq;
  if (queue->tail - queue->head >= (unsigned)cq->cqe) abort();
  queue->ring[queue->tail++ % COMPLETIONS_MAX] = completion;
  if (queue->armed) eventfd_write(cq->channel->fd, 1);
  queue->armed = 0;
}

// Returns false unless the key allows the write.
static int write_remotely(struct pair* peer, struct ibv_send_wr* request, unsigned size) {
  const struct region* region = regions[request->wr.rdma.rkey % REGIONS_MAX];
  if (!region || region->mr.pd != peer->qp.pd || !(region->access & IBV_ACCESS_REMOTE_WRITE))
    return 0;
  const uint64_t at = request->wr.rdma.remote_addr - region->iova;
  if (at > region->mr.length || size > region->mr.length - at) return 0;
  memcpy((char*)region->mr.addr + at, (void*)request->sg_list->addr, size);
  if (region->is_place) fake_placed_bytes += size;
  return 1;
}

static int deliver(struct pair* own, struct ibv_send_wr* request) {
  struct pair* peer = pairs[own->peer];
  struct ibv_device* card = own->qp.context->device;
  const unsigned size = request->num_sge ? request->sg_list->length : 0;
  const unsigned inline_max = IS(card, "erdma") ? 96 : IS(card, "narrow") ? 32 : 256;
  if (request->send_flags & IBV_SEND_INLINE && size > inline_max) {
    ++fake_refused_posts;
    return -EINVAL;
  }
  struct ibv_wc sent = {.wr_id = request->wr_id, .opcode = IBV_WC_RDMA_WRITE};
  sent.status = peer && peer->has_grh == own->has_grh ? fake_next_status : IBV_WC_RETRY_EXC_ERR;
  fake_next_status = IBV_WC_SUCCESS;
  if (own->has_failed) sent.status = IBV_WC_WR_FLUSH_ERR;
  if (!sent.status && size && !write_remotely(peer, request, size))
    sent.status = IBV_WC_REM_ACCESS_ERR;
  if (sent.status != IBV_WC_SUCCESS) {
    own->has_failed = 1;
    sent.vendor_err = 0x88;
    complete(own->qp.send_cq, sent);
    return 0;
  }
  if (request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
    if (--peer->receives < 0) abort();
    struct ibv_wc received = {.opcode = IBV_WC_RECV_RDMA_WITH_IMM, .byte_len = size};
    received.imm_data = request->imm_data;
    complete(peer->qp.recv_cq, received);
  }
  if (request->send_flags & IBV_SEND_SIGNALED) complete(own->qp.send_cq, sent);
  return 0;
}

static int post_send(struct ibv_qp* qp, struct ibv_send_wr* request, struct ibv_send_wr** bad) {
  int result;
  LOCKED(result = deliver((struct pair*)qp, request));
  return result;
}

static int post_recv(struct ibv_qp* qp, struct ibv_recv_wr* request, struct ibv_recv_wr** bad) {
  for (; request; request = request->next) LOCKED(++((struct pair*)qp)->receives);
  return 0;
}

static int poll_cq(struct ibv_cq* cq, int most, struct ibv_wc* out) {
  struct completions* queue = (struct completions*)cq;
  int count = 0;
  pthread_mutex_lock(&lock);
  while (count < most && queue->head != queue->tail) {
    out[count++] = queue->ring[queue->head++ % COMPLETIONS_MAX];
  }
  pthread_mutex_unlock(&lock);
  return count;
}

static int arm(struct ibv_cq* cq, int solicited) {
  LOCKED(((struct completions*)cq)->armed = 1);
  return 0;
}

// Devices and ports.

int ibv_fork_init(void) { return 0; }
void ibv_free_device_list(struct ibv_device** devices) {}
const char* ibv_get_device_name(struct ibv_device* device) { return device->name; }

__attribute__((constructor)) static void list_cards(void) {
  char* rest = strdup(getenv("FAKE_CARDS"));
  for (int i = 0; rest; ++i) {
    struct ibv_device* card = card_list[i] = &cards[i];
    strcpy(card->name, strsep(&rest, ","));
    card->transport_type = IS(card, "iwarp") ? IBV_TRANSPORT_IWARP
                           : IS(card, "efa") ? IBV_TRANSPORT_UNSPECIFIED
                                             : IBV_TRANSPORT_IB;
  }
}

struct ibv_device** ibv_get_device_list(int* count) {
  for (*count = 0; card_list[*count];) ++*count;
  return card_list;
}

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  int events[2];
  if (fake_contexts >= fake_contexts_max) return errno = ENOMEM, NULL;
  if (pipe(events)) return NULL;
  struct ibv_context* context = calloc(1, sizeof *context);
  context->device = device;
  context->async_fd = events[0];
  context->cmd_fd = event_writer = events[1];
  context->ops.post_send = post_send;
  context->ops.post_recv = post_recv;
  context->ops.poll_cq = poll_cq;
  context->ops.req_notify_cq = arm;
  LOCKED((++fake_opens, ++fake_contexts));
  return context;
}

int ibv_close_device(struct ibv_context* context) {
  close(context->async_fd);
  close(context->cmd_fd);
  LOCKED(--fake_contexts);
  return 0;
}

int ibv_get_async_event(struct ibv_context* context, struct ibv_async_event* event) {
  *event = (struct ibv_async_event){.element.port_num = 1};
  if (read(context->async_fd, &event->event_type, sizeof(int)) <= 0) return -1;
  ++fake_unacknowledged;
  return 0;
}

void ibv_ack_async_event(struct ibv_async_event* event) { --fake_unacknowledged; }

int ibv_query_device(struct ibv_context* context, struct ibv_device_attr* found) {
  *found = (struct ibv_device_attr){.phys_port_cnt = 1};
  return IS(context->device, "dead") ? EIO : 0;
}

int ibv_query_port(struct ibv_context* context, uint8_t number, struct _compat_ibv_port_attr* out) {
  struct ibv_port_attr* port = (struct ibv_port_attr*)out;
  struct ibv_device* card = context->device;
  port->state = IS(card, "down") ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
  port->active_mtu = IBV_MTU_4096;
  port->gid_tbl_len = 1;
  port->pkey_tbl_len = is_infiniband(card) ? 128 : 1;
  port->lid = is_infiniband(card) ? 7 : IS(card, "iwarp");
  port->link_layer = is_infiniband(card) ? IBV_LINK_LAYER_INFINIBAND
                     : IS(card, "efa")   ? IBV_LINK_LAYER_UNSPECIFIED
                                         : IBV_LINK_LAYER_ETHERNET;
  port->flags = IS(card, "grh") ? IBV_QPF_GRH_REQUIRED : 0;
  return 0;
}

static void write_infiniband_gid(int card, uint8_t* gid) {
  memcpy(gid, "\xfe\x80\0\0\0\0\0\0\1\2\3\4\5\6\7", 15);
  gid[15] = card;
}

ssize_t _ibv_query_gid_table(struct ibv_context* context, struct ibv_gid_entry* entry, size_t most,
                             uint32_t flags, size_t size) {
  struct ibv_device* card = context->device;
  *entry = (struct ibv_gid_entry){.port_num = 1, .gid_type = IBV_GID_TYPE_IB};
  if (is_infiniband(card) || IS(card, "efa") || IS(card, "iwarp")) {
    write_infiniband_gid(card - cards, entry->gid.raw);
  } else {
    entry->gid_type = IBV_GID_TYPE_ROCE_V2;
    memcpy(entry->gid.raw + 10, "\xff\xff\x7f\0\0", 5);
    entry->gid.raw[15] = IS(card, "elsewhere") || IS(card, "down") ? 9 : 1;
  }
  return 1;
}

// The machine's one interface is IPoIB on the card `fake_ipoib_card`. Its alias has 127.0.0.1.
int getifaddrs(struct ifaddrs** first) {
  struct {
    struct ifaddrs link, alias;
    struct sockaddr_in address;
    struct sockaddr_ll hardware;
    char rest_of_hardware[16];
  }* all = calloc(1, sizeof *all);
  all->address.sin_family = AF_INET;
  all->address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  all->hardware.sll_family = AF_PACKET;
  all->hardware.sll_hatype = fake_ipoib_card < 0 ? ARPHRD_LOOPBACK : ARPHRD_INFINIBAND;
  all->hardware.sll_halen = 20;
  write_infiniband_gid(fake_ipoib_card, all->hardware.sll_addr + 4);
  all->link = (struct ifaddrs){&all->alias, "ib0", 0, (struct sockaddr*)&all->hardware};
  all->alias = (struct ifaddrs){NULL, "ib0:1", 0, (struct sockaddr*)&all->address};
  *first = &all->link;
  return 0;
}

void freeifaddrs(struct ifaddrs* first) { free(first); }

// Queues and memory. Nothing is freed, since a test's process is short.

struct ibv_pd* ibv_alloc_pd(struct ibv_context* context) {
  struct ibv_pd* domain = calloc(1, sizeof *domain);
  domain->context = context;
  return domain;
}

struct ibv_comp_channel* ibv_create_comp_channel(struct ibv_context* context) {
  struct ibv_comp_channel* channel = calloc(1, sizeof *channel);
  channel->fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
  return channel;
}

struct ibv_cq* ibv_create_cq(struct ibv_context* context, int size, void* data,
                             struct ibv_comp_channel* channel, int vector) {
  struct completions* queue = calloc(1, sizeof *queue);
  queue->cq = (struct ibv_cq){.context = context, .channel = channel, .cqe = size};
  return &queue->cq;
}

int ibv_get_cq_event(struct ibv_comp_channel* channel, struct ibv_cq** cq, void** data) {
  eventfd_t one;
  return eventfd_read(channel->fd, &one);
}

struct ibv_qp* ibv_create_qp(struct ibv_pd* domain, struct ibv_qp_init_attr* wanted) {
  struct ibv_device* card = domain->context->device;
  if (IS(card, "efa")) return errno = EOPNOTSUPP, NULL;
  if (IS(card, "narrow")) wanted->cap.max_inline_data = 32;
  struct pair* pair = calloc(1, sizeof *pair);
  pair->qp.context = domain->context;
  pair->qp.pd = domain;
  pair->qp.send_cq = wanted->send_cq;
  pair->qp.recv_cq = wanted->recv_cq;
  LOCKED(pairs[pair->qp.qp_num = ++pair_count] = pair);
  fake_card[pair->qp.qp_num] = card - cards;
  return &pair->qp;
}

int ibv_modify_qp(struct ibv_qp* qp, struct ibv_qp_attr* state, int fields) {
  if (fields & IBV_QP_PKEY_INDEX) fake_pkey_index[qp->qp_num] = state->pkey_index;
  if (state->qp_state != IBV_QPS_RTR) return 0;
  if (IS(qp->context->device, "iwarp")) return EINVAL;
  if (!IS(qp->context->device, "ib") && !state->ah_attr.is_global) return EINVAL;
  fake_traffic_class[qp->qp_num] = state->ah_attr.grh.traffic_class;
  fake_service_level[qp->qp_num] = state->ah_attr.sl;
  ((struct pair*)qp)->peer = state->dest_qp_num;
  ((struct pair*)qp)->has_grh = state->ah_attr.is_global;
  return 0;
}

struct ibv_mr* ibv_reg_mr_iova2(struct ibv_pd* domain, void* address, size_t size, uint64_t iova,
                                unsigned access) {
  if (fake_cannot_pin) return errno = ENOMEM, NULL;
  struct region* region = calloc(1, sizeof *region);
  if (!(access & IBV_ACCESS_RELAXED_ORDERING)) ++fake_strict_regions;
  region->mr = (struct ibv_mr){.pd = domain, .addr = address, .length = size};
  region->iova = iova;
  region->access = access;
  region->is_place = iova != (uintptr_t)address;
  LOCKED((regions[region->mr.rkey = ++region_count] = region,
          fake_open_bytes += region->is_place * size));
  return &region->mr;
}

struct ibv_mr* ibv_reg_mr(struct ibv_pd* domain, void* address, size_t size, int access) {
  return ibv_reg_mr_iova2(domain, address, size, (uintptr_t)address, access);
}

int ibv_dereg_mr(struct ibv_mr* mr) {
  LOCKED((fake_open_bytes -= regions[mr->rkey]->is_place * mr->length, regions[mr->rkey] = NULL));
  return 0;
}

int ibv_destroy_qp(struct ibv_qp* qp) {
  LOCKED(pairs[qp->qp_num] = NULL);
  return 0;
}

void ibv_ack_cq_events(struct ibv_cq* cq, unsigned count) {}
int ibv_destroy_comp_channel(struct ibv_comp_channel* channel) { return close(channel->fd); }
int ibv_destroy_cq(struct ibv_cq* cq) { return 0; }
int ibv_dealloc_pd(struct ibv_pd* domain) { return 0; }
