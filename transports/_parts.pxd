# Copying between a list of buffers and one flat buffer.

from libc.string cimport memcpy
from posix.uio cimport iovec


cdef inline size_t total_bytes(const iovec* parts, int count) noexcept nogil:
    cdef inline size_t total = 0
    cdef int i
    for i in range(count):
        total += parts[i].iov_len
    return total


cdef inline void copy(const iovec* parts, char* flat, size_t size, bint into_flat) noexcept nogil:
    cdef size_t piece
    while size:
        piece = min(size, parts.iov_len)
        if piece and into_flat:
            memcpy(flat, parts.iov_base, piece)
        elif piece:
            memcpy(parts.iov_base, flat, piece)
        flat += piece
        size -= piece
        parts += 1
