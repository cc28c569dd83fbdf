from libcpp.string cimport string

from stepwire.coordinator.native cimport MergedStep


cdef int apply_step(void* journal, const MergedStep& step, string* cause) noexcept nogil
