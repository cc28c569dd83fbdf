from csrc.api cimport Error
from stepwire.wire.native cimport WireHeader


cdef object to_python(const WireHeader* header)
cdef object to_exception(const Error& failure)
cdef const char* start_of(view) noexcept
