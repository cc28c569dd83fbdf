from libc.stdint cimport int64_t

cdef extern from "os/clock.hpp" namespace "stepwire" nogil:
    int64_t now_ns() noexcept
    # deadline_after() throws only for a timeout that Python's own check would have refused.
    int64_t deadline_after(double seconds) noexcept

cdef extern from "os/descriptor.hpp" namespace "stepwire" nogil:
    cdef cppclass Origin:
        bint is_inherited() noexcept
