from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.string cimport string

cimport stepwire.coordinator.native as native
from csrc.base cimport Budget
from stepwire.wire.native cimport WireHeader


cdef class Workspace:
    cdef native.Workspace shared
    cdef object budget_owner

    cdef void count_in(self, Budget* budget, object owner) noexcept


cdef class StepSink:
    cdef int apply(self, const native.MergedStep& step, string* cause) noexcept nogil
    cdef bint hears_every_event(self) noexcept nogil
    cdef void confirmed(self, uint64_t lead_id, int64_t step) noexcept nogil


cdef class Steps:
    cdef native.Steps* core
    cdef Workspace workspace
    cdef StepSink sink
    cdef readonly str name
    cdef object opened_terms
    cdef bint names_others, has_others
    cdef dict fenced
    cdef object counts
    cdef uint64_t counts_id  # The id is that of the live session, or 0.
    cdef object counted  # The event that started the session with that id.

    cdef str explain(self, int status, const WireHeader& header)
    cdef native.Seat* find_seat(self, uint32_t rank) except NULL
    cdef take_event(self, event, tuple others)
    cdef take_table_event(self, event)
    cdef move(self, native.RepairMove move)
    cdef start(self, started, tuple others)
    cdef settle_counts(self)
    cdef present_job(self)
    cdef take_seat(self, seated)
    cdef fence(self, uint64_t ticket)
    cdef remember(self, remembered)
    cdef restore(self, repair)
