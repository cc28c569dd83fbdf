from posix.uio cimport iovec


cdef class Stream:
    cdef object __weakref__
    cdef readonly int fd
    cdef readonly bint in_memory

    cdef Py_ssize_t read(self, const iovec* parts, int count) noexcept nogil
    cdef Py_ssize_t write(self, const iovec* parts, int count) noexcept nogil
    cdef char* reserve(self, size_t size) noexcept nogil
    cdef void publish(self, size_t size) noexcept nogil
    cdef int prepare_sleep(self, bint writing) noexcept nogil
    cdef void wake(self, bint signalled) noexcept nogil


cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN
        POLLOUT

cdef extern from "<sys/socket.h>" nogil:
    enum:
        MSG_DONTWAIT
        MSG_NOSIGNAL
