"""The coordinator for servers that bring their own transport and storage."""

from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy
from libcpp.memory cimport unique_ptr
from libcpp.string cimport string

from csrc.api cimport Error
from stepwire.coordinator.native cimport MergedStep, Sink
from stepwire.wire._codec cimport start_of, to_exception, to_python
from stepwire.wire._codes cimport Code

import numpy as np

from stepwire.coordinator._steps import HELD_BYTES_DEFAULT
from stepwire.wire import _checks
from stepwire.wire._codec import as_bytes

cdef extern from "coordinator/core/coordinator.hpp" nogil:
    """
    static bool exchange_on(stepwire::Error* error, stepwire::Coordinator* coordinator,
                            const std::string& table, const char* payload, size_t size,
                            stepwire::Sink sink, int64_t* committed) {
      return stepwire::attempt(
          error, [&] { *committed = coordinator->exchange(table, payload, size, sink); });
    }
    """
    cdef cppclass NativeCoordinator "stepwire::Coordinator":
        NativeCoordinator(size_t held_bytes_max) except +

    bint exchange_on(
        Error* error, NativeCoordinator* coordinator, const string& table, const char* payload,
        size_t size, Sink sink, int64_t* committed,
    )


cdef str describe(object raised):
    # An exception that left call_apply() would be printed, and the step would count as applied.
    try:
        return str(repr(raised))
    except BaseException:
        return type(raised).__name__


cdef class Exchange:
    """One call of `exchange`, and what its `apply` has raised."""

    cdef object apply, table, raised


cdef int apply_unless_empty(void* context, const MergedStep& step, string* cause) noexcept nogil:
    return call_apply(context, step, cause) if step.header.rows else <int>Code.OK


cdef int call_apply(void* context, const MergedStep& step, string* cause) noexcept with gil:
    cdef Exchange exchange = <Exchange>context
    cdef uintptr_t key_address, grad_address
    try:
        keys = np.empty(step.header.rows, np.uint64)
        grads = np.empty((step.header.rows, step.header.dim), np.float32)
        key_address, grad_address = keys.ctypes.data, grads.ctypes.data
        with nogil:
            memcpy(
                <void*>key_address, step.tables[0].merged.keys(),
                step.header.rows * sizeof(uint64_t),
            )
            step.tables[0].merged.write_means(step.header.divisor, <float*>grad_address)
        exchange.apply(exchange.table, keys, grads, to_python(&step.header))
    except BaseException as raised:
        exchange.raised = raised
        cause[0] = describe(raised).encode(errors="backslashreplace")
        return <int>Code.APPLY_FAILED
    return <int>Code.OK


cdef class Coordinator:
    """Calls `apply(table, keys, grads, header)` once for each non-empty step, in order.

    `keys` are unique and `grads` are summed and divided; both are the callback's to keep. Any
    thread may call `exchange`. Calls for one table take turns, and different tables do not wait
    for each other. `held_bytes` caps the chunks that one table holds for a step.
    """

    cdef object apply
    cdef unique_ptr[NativeCoordinator] owned

    def __cinit__(self, apply, *, held_bytes=HELD_BYTES_DEFAULT):
        if not callable(apply):
            raise TypeError(f"apply must be a function, not {apply!r}")
        self.apply = apply
        cdef size_t held_bytes_max = _checks.integer("held_bytes", held_bytes, 1)
        self.owned.reset(new NativeCoordinator(held_bytes_max))

    def exchange(self, table, payload):
        """Takes one version 1 payload, and returns the last committed step, or -1."""
        cdef string name = _checks.label("table", table).encode()
        view = as_bytes(payload)
        cdef const char* data = start_of(view)
        cdef size_t size = len(view)
        cdef Exchange exchange = Exchange()
        cdef Sink sink = Sink(apply_unless_empty, <void*>exchange)
        cdef int64_t committed = -1
        cdef Error failure
        exchange.apply, exchange.table = self.apply, table
        with nogil:
            exchange_on(&failure, self.owned.get(), name, data, size, sink, &committed)
        if not failure.status:
            return committed
        raised, exchange.raised = exchange.raised, None
        if raised is not None and not isinstance(raised, Exception):
            raise raised  # Ctrl-C and exits keep their meaning.
        raise to_exception(failure) from raised
