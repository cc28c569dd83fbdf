from csrc.base cimport Node


cdef bint look_up_next(Node* early_chunks) noexcept nogil
