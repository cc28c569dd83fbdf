cdef class IdleWork:
    cdef bint do_some(self) noexcept nogil
