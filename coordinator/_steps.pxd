from libc.stdint cimport uint32_t

cimport stepwire.coordinator.native as native
from csrc.base cimport Budget
from stepwire.wire.native cimport WireHeader


cdef class Workspace:
    cdef native.Workspace shared
    cdef object budget_owner

    cdef void count_in(self, Budget* budget, object owner) noexcept


cdef class Steps:
    cdef native.Steps* core
    cdef Workspace workspace
    cdef object listener
    cdef readonly str name
    cdef object opened_terms
    cdef readonly dict fenced
    cdef readonly tuple others

    cdef str explain(self, int status, const WireHeader& header)
    cdef native.Seat* find_seat(self, uint32_t rank) except NULL
