cimport numpy as cnp
from libc.stdint cimport uint32_t

from csrc.kernels cimport Magnitude


cdef cnp.ndarray checked_keys(keys)
cdef cnp.ndarray checked_grads(given, cnp.ndarray keys, uint32_t dim)
cdef Magnitude peak_in(const float* values, size_t count) noexcept
cdef object not_finite(cnp.ndarray keys, grads, bint is_narrow, uint32_t rank)
cdef cnp.ndarray rows_for(cnp.ndarray keys, out, uint32_t dim)
