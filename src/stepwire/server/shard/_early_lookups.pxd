from stepwire.coordinator.native cimport Workspace


cdef bint look_up_next(Workspace* workspace) noexcept nogil
