"""What the server needs from the storage of one table."""

from libc.stdint cimport uint32_t, uint64_t

from csrc.kernels cimport Step
from csrc.merge cimport Merge
from stepwire.wire._codes cimport Code


cdef class Store:
    """After a call that does not return OK, `failure` says why.

    `first_clock` is how many steps the table had when it was opened.
    """

    cdef Code pull(
        self, const uint64_t* keys, size_t count, bint initial, char* out
    ) noexcept nogil:
        """Writes a row for each key to `out`, which need not be aligned."""
        return Code.UNSUPPORTED

    cdef void locate(
        self, const uint64_t* keys, size_t count, bint for_step, uint32_t* places
    ) noexcept nogil:
        """Lets a store find all of a pull's rows at once, for gather() to copy piece by piece."""

    cdef Code gather(
        self, const uint64_t* keys, const uint32_t* places, size_t count, bint initial, char* out
    ) noexcept nogil:
        """As pull(), with what locate() wrote. The table has not changed since."""
        return self.pull(keys, count, initial, out)

    cdef Code apply(self, const Merge* merge, const Step* step) noexcept nogil:
        return Code.UNSUPPORTED

    def close(self):
        """The server has stopped."""
