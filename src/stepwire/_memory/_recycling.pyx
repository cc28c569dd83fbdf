"""Makes ordinary arrays whose memory is used again, step after step.

glibc gives a step's large arrays back to the system as they are freed, and the next step then pays
a page fault for every 4 KiB. The GIL guards the pool, which the whole process shares.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset, strcpy

from csrc.base cimport Buffer, BufferPool
from csrc.system cimport now_ns

import math

import numpy as np

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* (*malloc)(void* context, size_t size) noexcept
        void* (*calloc)(void* context, size_t count, size_t size) noexcept
        void* (*realloc)(void* context, void* start, size_t size) noexcept
        void (*free)(void* context, void* start, size_t size) noexcept

    ctypedef struct PyDataMem_Handler:
        char[127] name
        uint8_t version
        PyDataMemAllocator allocator

    object PyDataMem_SetHandler(object handler)

cdef enum:
    # glibc keeps smaller blocks by itself, and numpy gives larger ones huge pages.
    BYTES_MIN = 128 << 10
    BYTES_MAX = 32 << 20
    # An allocation frees what has been idle for this long, at least.
    IDLE_NS = 1_000_000_000

# Arrays may outlive the module's statics, so the pool is never destroyed.
cdef BufferPool* pool = new BufferPool()
cdef int64_t trimmed_ns = 0


cdef void* take(void* context, size_t size) noexcept:
    global trimmed_ns
    if now_ns() - trimmed_ns > IDLE_NS:
        trimmed_ns = now_ns()
        pool.trim()
    cdef Buffer* buffer = pool.take(size)
    return buffer.bytes() if buffer else NULL


cdef void* take_zeros(void* context, size_t count, size_t size) noexcept:
    """A finalizer may make any array while our handler is in place."""
    cdef void* start = take(context, count * size)
    return memset(start, 0, count * size) if start else NULL


cdef void give(void* context, void* start, size_t size) noexcept:
    if start:
        pool.give(<Buffer*>start - 1)


cdef void* resize(void* context, void* start, size_t size) noexcept:
    cdef void* moved = take(context, size)
    if moved and start:
        memcpy(moved, start, min(size, (<Buffer*>start - 1).size))
        give(context, start, 0)
    return moved


cdef PyDataMem_Handler allocator
strcpy(allocator.name, b"stepwire")
allocator.version = 1
allocator.allocator.malloc, allocator.allocator.realloc = take, resize
allocator.allocator.calloc, allocator.allocator.free = take_zeros, give
cdef object handler = PyCapsule_New(&allocator, b"mem_handler", NULL)


cdef cnp.ndarray new_array(int axes, cnp.npy_intp* shape, int kind, size_t size):
    """An unset array, of `size` bytes."""
    if not BYTES_MIN <= size <= BYTES_MAX:
        return cnp.PyArray_EMPTY(axes, shape, kind, 0)
    usual = PyDataMem_SetHandler(handler)
    try:
        return cnp.PyArray_EMPTY(axes, shape, kind, 0)
    finally:
        PyDataMem_SetHandler(usual)


def empty(tuple shape, kind):
    """As np.empty."""
    if not BYTES_MIN <= np.dtype(kind).itemsize * math.prod(shape) <= BYTES_MAX:
        return np.empty(shape, kind)
    usual = PyDataMem_SetHandler(handler)
    try:
        return np.empty(shape, kind)
    finally:
        PyDataMem_SetHandler(usual)


def free_idle():
    pool.trim()
    pool.trim()
