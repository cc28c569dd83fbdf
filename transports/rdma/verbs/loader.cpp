// Loads libibverbs when rdma:// is first used, so that libstepwire also runs where it is missing.
//
// Each of its functions that we call is defined here, unexported, and passes the call on. So the
// rest of the code, and the inline functions of verbs.h, call it as if it had been linked. The data
// path goes through the device's own table of functions, and never comes here.
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "transports/rdma/endpoint.hpp"

// A lookup in the whole process also finds what has been preloaded in front of libibverbs.
#define REAL(name)                                                                          \
  [] {                                                                                      \
    static const auto real = reinterpret_cast<decltype(&name)>(dlsym(RTLD_DEFAULT, #name)); \
    return real;                                                                            \
  }()

int ibv_fork_init() { return REAL(ibv_fork_init)(); }
ibv_device** ibv_get_device_list(int* count) { return REAL(ibv_get_device_list)(count); }
void ibv_free_device_list(ibv_device** devices) { return REAL(ibv_free_device_list)(devices); }
const char* ibv_get_device_name(ibv_device* device) { return REAL(ibv_get_device_name)(device); }
ibv_context* ibv_open_device(ibv_device* device) { return REAL(ibv_open_device)(device); }
int ibv_close_device(ibv_context* context) { return REAL(ibv_close_device)(context); }
int ibv_query_device(ibv_context* context, ibv_device_attr* found) {
  return REAL(ibv_query_device)(context, found);
}
int(ibv_query_port)(ibv_context* context, uint8_t port, _compat_ibv_port_attr* found) {
  return REAL(ibv_query_port)(context, port, found);
}
ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t count,
                             uint32_t flags, size_t entry_bytes) {
  return REAL(_ibv_query_gid_table)(context, entries, count, flags, entry_bytes);
}
int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  return REAL(ibv_get_async_event)(context, event);
}
void ibv_ack_async_event(ibv_async_event* event) { return REAL(ibv_ack_async_event)(event); }
const char* ibv_event_type_str(ibv_event_type type) { return REAL(ibv_event_type_str)(type); }
const char* ibv_wc_status_str(ibv_wc_status status) { return REAL(ibv_wc_status_str)(status); }
ibv_pd* ibv_alloc_pd(ibv_context* context) { return REAL(ibv_alloc_pd)(context); }
int ibv_dealloc_pd(ibv_pd* domain) { return REAL(ibv_dealloc_pd)(domain); }
ibv_mr*(ibv_reg_mr)(ibv_pd * domain, void* start, size_t bytes, int access) {
  return REAL(ibv_reg_mr)(domain, start, bytes, access);
}
ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* start, size_t bytes, uint64_t iova,
                         unsigned access) {
  return REAL(ibv_reg_mr_iova2)(domain, start, bytes, iova, access);
}
int ibv_dereg_mr(ibv_mr* region) { return REAL(ibv_dereg_mr)(region); }
ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  return REAL(ibv_create_comp_channel)(context);
}
int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  return REAL(ibv_destroy_comp_channel)(channel);
}
ibv_cq* ibv_create_cq(ibv_context* context, int size, void* data, ibv_comp_channel* channel,
                      int vector) {
  return REAL(ibv_create_cq)(context, size, data, channel, vector);
}
int ibv_destroy_cq(ibv_cq* queue) { return REAL(ibv_destroy_cq)(queue); }
int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void** data) {
  return REAL(ibv_get_cq_event)(channel, queue, data);
}
void ibv_ack_cq_events(ibv_cq* queue, unsigned count) {
  return REAL(ibv_ack_cq_events)(queue, count);
}
ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  return REAL(ibv_create_qp)(domain, wanted);
}
int ibv_modify_qp(ibv_qp* pair, ibv_qp_attr* state, int fields) {
  return REAL(ibv_modify_qp)(pair, state, fields);
}
int ibv_destroy_qp(ibv_qp* pair) { return REAL(ibv_destroy_qp)(pair); }

namespace stepwire {
namespace {

std::string load_verbs() {
  if (!dlopen("libibverbs.so.1", RTLD_NOW | RTLD_GLOBAL)) return dlerror();
  if (!REAL(_ibv_query_gid_table)) return "libibverbs is older than release 32";
  // Before Linux 5.9 a fork could take a provider's queues from under the device. The call comes
  // too late, and fails, only if the process has registered memory already.
  ibv_fork_init();
  return {};
}

}  // namespace

std::string why_no_verbs() {
  static const std::string& why = *new std::string(load_verbs());
  return why;
}

}  // namespace stepwire
