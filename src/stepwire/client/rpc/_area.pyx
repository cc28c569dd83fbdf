"""Hands out arrays, from memory that the client shares with its servers."""

cimport cython
cimport numpy as cnp
from libc.errno cimport ENOSPC, errno
from libc.string cimport memcpy
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
)

from csrc.ring cimport kAreaBytes
from stepwire.client.rpc._call cimport IN_PLACE_BYTES_MIN, Piece, ShardRequest, float_bytes

import os
import threading
import weakref

cnp.import_array()

cdef extern from "<sys/mman.h>":
    enum:
        MREMAP_FIXED
        MREMAP_MAYMOVE

    void* mremap(void* start, size_t size, size_t new_size, int flags, void* new_start) noexcept

cdef extern from "<unistd.h>":
    int getpagesize() noexcept

cdef enum:
    # Fresh pages cost a fault on both sides, so this much of what is freed keeps its memory.
    IDLE_BYTES_MAX = 256 << 20
    AXES_MAX = 64

cdef object areas = weakref.WeakSet()
cdef object forking = threading.local()  # Several threads may be about to fork.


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
        self.idle, self.vacated, self.in_use, self.is_open = {}, {}, {}, True
        check(self.own.create())
        areas.add(self)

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
        self.in_use[block.offset] = block.size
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

    cdef bint holds_all(self, const ShardRequest* request) noexcept nogil:
        """Whether the request's floats are here, and are enough to be worth using in place."""
        cdef const Piece* piece = request.pieces
        cdef size_t total = 0
        while piece != request.pieces_end:
            if piece.rows and not self.holds(piece.floats, float_bytes(piece)):
                return False
            total += float_bytes(piece)
            piece += 1
        return total >= IN_PLACE_BYTES_MIN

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
        self.in_use.pop(offset, None)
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


@cython.final
cdef class PrivateCopy:
    """An area's arrays as they were before a fork, which does not copy shared memory by itself."""

    cdef Area area
    cdef char* start
    cdef size_t size

    def __cinit__(self, Area area not None):
        cdef size_t offset, size
        cdef dict blocks = area.in_use.copy()
        self.area, self.size = area, area.never_used
        cdef void* start = mmap(
            NULL, self.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
            -1, 0,
        )
        check(errno if start == MAP_FAILED else 0)
        self.start = <char*>start
        for offset, size in blocks.items():
            memcpy(self.start + offset, area.own.base() + offset, size)

    def __dealloc__(self):
        if self.start:
            munmap(self.start, self.size)

    cdef take_areas_place(self):
        cdef int flags = MREMAP_MAYMOVE | MREMAP_FIXED
        cdef void* moved = mremap(self.start, self.size, self.size, flags, self.area.own.base())
        check(errno if moved == MAP_FAILED else 0)
        self.start = NULL


def _copy_arrays():
    cdef Area area
    forking.copies = []
    for area in list(areas):
        if area.in_use:
            forking.copies.append(PrivateCopy(area))


def _drop_copies():
    forking.copies = []


def _use_copies():
    areas.clear()  # They are private from now on, so a further fork copies them by itself.
    for copy in forking.copies:
        (<PrivateCopy>copy).take_areas_place()
    _drop_copies()


os.register_at_fork(before=_copy_arrays, after_in_parent=_drop_copies, after_in_child=_use_copies)


cdef check(int cause):
    if cause:
        raise OSError(cause, os.strerror(cause))


cdef size_t size_class(size_t size) noexcept:
    """Rounds up to whole pages, in four sizes per power of two, so that blocks are reused."""
    cdef size_t step = getpagesize()
    while step * 8 < size:
        step *= 2
    return max((size + step - 1) // step, <size_t>1) * step
