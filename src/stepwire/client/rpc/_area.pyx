"""Hands out the arrays of `client.empty`, from memory that the client shares with its server."""

cimport cython
cimport numpy as cnp
from libc.errno cimport ENOSPC

from csrc.ring cimport kAreaBytes

import os

cnp.import_array()

cdef extern from "<unistd.h>":
    int getpagesize() noexcept

cdef enum:
    # Fresh pages cost a fault on both sides, so this much of what is freed keeps its memory.
    IDLE_BYTES_MAX = 256 << 20
    AXES_MAX = 64


@cython.final
@cython.no_gc
cdef class Block:
    """A block is the base of one array, and keeps the area mapped."""

    cdef Area area
    cdef size_t offset, size

    def __dealloc__(self):
        if self.area is not None:
            self.area.give(self.offset, self.size)


cdef class Area:
    """The GIL guards the lists of free blocks, which are by size. An OSError is a lack of room."""

    def __cinit__(self):
        self.idle, self.vacated, self.is_open = {}, {}, True
        check(self.own.create())

    def empty(self, tuple shape, size_t floats):
        cdef cnp.npy_intp sizes[AXES_MAX]
        cdef size_t axis, axes = len(shape)
        if axes > AXES_MAX:
            raise ValueError(f"an array has at most {<int>AXES_MAX} axes")
        for axis in range(axes):
            sizes[axis] = shape[axis]
        cdef Block block = Block.__new__(Block)
        block.size = size_class(min(floats, kAreaBytes) * sizeof(float))
        block.offset = self.take(block.size)
        block.area = self
        cdef cnp.ndarray array = cnp.PyArray_SimpleNewFromData(
            axes, sizes, cnp.NPY_FLOAT32, self.own.base() + block.offset
        )
        cnp.set_array_base(array, block)
        return array

    def close(self):
        """Arrays that are in use stay valid. From now on, freed memory goes back at once."""
        idle, self.idle, self.is_open = self.idle, {}, False
        for size, offsets in idle.items():
            for offset in offsets:
                self.own.vacate(offset, size)

    cdef bint holds(self, const char* start, size_t size) noexcept nogil:
        self.monitor.lock()
        cdef bint is_held = self.own.holds(start, size)
        self.monitor.unlock()
        return is_held

    cdef bint detach(self, const char* start, size_t size) noexcept nogil:
        self.monitor.lock()
        cdef bint is_detached = self.own.detach(start, size)
        self.monitor.unlock()
        return is_detached

    cdef size_t take(self, size_t size) except? 0:
        cdef size_t offset
        if offsets := self.idle.get(size):
            self.idle_bytes -= size
            return offsets.pop()
        if offsets := self.vacated.get(size):
            check(self.own.populate(offsets[len(offsets) - 1], size))
            return offsets.pop()
        check(ENOSPC if size > kAreaBytes - self.never_used else 0)
        check(self.own.populate(self.never_used, size))
        offset, self.never_used = self.never_used, self.never_used + size
        return offset

    cdef give(self, size_t offset, size_t size):
        if self.own.fd() < 0:  # A forked child has no part in the area.
            return
        # A server may still be using what was detached, so that is never given out again.
        cdef bint is_shared = self.holds(self.own.base() + offset, size)
        cdef bint is_kept = self.is_pinned or self.idle_bytes + size <= IDLE_BYTES_MAX
        if is_shared and self.is_open and is_kept:
            self.idle_bytes += size
            self.idle.setdefault(size, []).append(offset)
            return
        self.monitor.lock()
        self.own.vacate(offset, size)
        self.monitor.unlock()
        if is_shared:
            self.vacated.setdefault(size, []).append(offset)


cdef check(int cause):
    if cause:
        raise OSError(cause, os.strerror(cause))


cdef size_t size_class(size_t size) noexcept:
    """Rounds up to whole pages, in four sizes per power of two, so that blocks are reused."""
    cdef size_t step = getpagesize()
    while step * 8 < size:
        step *= 2
    return max((size + step - 1) // step, <size_t>1) * step
