// The coordinator of <stepwire/stepwire.h>.
#include "api/c_calls.hpp"
#include "coordinator/core/coordinator.hpp"
#include "os/clock.hpp"

using namespace stepwire;

struct stepwire_coordinator : Coordinator {
  using Coordinator::Coordinator;
};

namespace {

struct HostApply {
  const char* table;
  stepwire_apply* apply;
  void* context;
};

Status call_host(void* context, const MergedStep& merged, std::string* cause) {
  const HostApply& host = *static_cast<HostApply*>(context);
  const Merged& sums = merged.tables[0].merged;
  const stepwire_step step{host.table, sums.keys(), sums.means(merged.header.divisor),
                           merged.header};
  if (!step.grads) {
    *cause = concat({"there is not enough memory for its gradients, so no row was changed"});
    return STEPWIRE_OUT_OF_MEMORY;
  }
  stepwire_error error;
  error.message[0] = 0;
  int result = 0;
  try {
    result = host.apply(host.context, &step, &error);
  } catch (const std::exception& thrown) {  // An exception would leave the session in mid-step.
    *cause = concat({"apply threw an exception: ", thrown.what()});
    return STEPWIRE_APPLY_FAILED;
  }
  if (!result) return STEPWIRE_OK;
  error.message[sizeof error.message - 1] = 0;
  *cause = error.message[0] ? concat({error.message}) : concat({"apply returned ", result});
  return STEPWIRE_APPLY_FAILED;
}

uint64_t checked_session(uint64_t session) {
  if (!session) throw Error(STEPWIRE_BAD_ARGUMENT, {"session must not be 0"});
  return session;
}

}  // namespace

stepwire_status stepwire_coordinator_create(const stepwire_coordinator_options* given,
                                            stepwire_coordinator** coordinator,
                                            stepwire_error* error) {
  return c_call(error, [&] {
    *required(coordinator, "coordinator") = nullptr;
    const uint64_t held_bytes = read_options(given).held_bytes;
    *coordinator = new stepwire_coordinator(held_bytes ? held_bytes : Workspace::kHeldBytesDefault);
  });
}

void stepwire_coordinator_destroy(stepwire_coordinator* coordinator) { delete coordinator; }

stepwire_status stepwire_exchange(stepwire_coordinator* coordinator, const char* table,
                                  const void* payload, size_t size, stepwire_apply* apply,
                                  void* context, int64_t* committed, stepwire_error* error) {
  return c_call(error, [&] {
    *required(committed, "committed") = -1;
    check_array(payload, size, 1, 1, "payload");
    HostApply host{table, required(apply, "apply"), context};
    *committed = required(coordinator, "coordinator")
                     ->exchange(checked_name(table), static_cast<const char*>(payload), size,
                                {call_host, &host});
  });
}

stepwire_status stepwire_coordinator_fail(stepwire_coordinator* coordinator, const char* table,
                                          uint64_t session, const char* cause,
                                          stepwire_error* error) {
  return c_call(error, [&] {
    required(coordinator, "coordinator")
        ->fail(checked_name(table), checked_session(session), required(cause, "cause"));
  });
}

stepwire_status stepwire_coordinator_wait(stepwire_coordinator* coordinator, const char* table,
                                          uint64_t session, int64_t step, double seconds,
                                          int64_t* committed, stepwire_error* error) {
  return c_call_or_status(error, [&]() -> Status {
    *required(committed, "committed") = -1;
    std::string why;
    if (required(coordinator, "coordinator")
            ->wait(checked_name(table), checked_session(session), step, deadline_after(seconds),
                   committed, error ? &why : nullptr)) {
      return STEPWIRE_OK;
    }
    return report({STEPWIRE_TIMEOUT,
                   {"table ", in_quotes(table), ": step ", step, " was not committed within ",
                    seconds, " s, as ", why, "; wait again, or fail the session"}},
                  error);
  });
}

stepwire_status stepwire_coordinator_fd(stepwire_coordinator* coordinator, int* fd,
                                        stepwire_error* error) {
  return c_call(error, [&] {
    *required(fd, "fd") = -1;
    *fd = required(coordinator, "coordinator")->fd();
  });
}
