"""Makes flat arrays of keys from strings, in each of the forms that callers hold them in."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8String, PyUnicode_DATA, PyUnicode_GET_LENGTH
from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.base cimport Array, xxh3

import operator

import numpy as np

cnp.import_array()

cdef size_t NOT_TEXT = <size_t>-1

cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object text)

# numpy's header hides these from a module that also loads in numpy 1, which has no StringDType.
# Their places in its table of functions are part of its ABI.
cdef extern from *:
    """
    #define lock_strings ((void* (*)(void*))PyArray_API[316])
    #define load_string ((int (*)(void*, const void*, npy_static_string*))PyArray_API[313])
    #define unlock_strings ((void (*)(void*))PyArray_API[318])
    """
    ctypedef struct npy_static_string:
        size_t size
        const char* buf
    void* lock_strings(void* dtype)
    int load_string(void* allocator, const void* packed, npy_static_string* text)
    void unlock_strings(void* allocator)


def keys_of_objects(list values):
    """Integers keep their bits. Anything but those, str and bytes is a TypeError."""
    keys = np.empty(len(values), np.uint64)
    cdef uint64_t[::1] out = keys
    cdef Py_ssize_t n
    with cython.boundscheck(True):  # An `__index__` may shorten the list.
        for n in range(out.shape[0]):
            out[n] = key_of(values[n])
    return keys


def keys_of_padded(cnp.ndarray array):
    """The array is flat and contiguous, with numpy's bytes or str in the native byte order."""
    keys = np.empty(cnp.PyArray_SIZE(array), np.uint64)
    cdef uint64_t[::1] out = keys
    cdef size_t n, size, width = cnp.PyArray_ITEMSIZE(array)
    cdef const char* item = <const char*>cnp.PyArray_DATA(array)
    cdef bint is_bytes = cnp.PyArray_TYPE(array) == cnp.NPY_STRING
    cdef Array[char] encoded
    if not encoded.reserve(width):
        raise MemoryError
    cdef const char* text
    for n in range(<size_t>out.shape[0]):
        size = width if is_bytes else encode(<const uint32_t*>item, width // 4, encoded.data())
        text = item if is_bytes else <const char*>encoded.data()
        if size != NOT_TEXT:
            while size and not text[size - 1]:
                size -= 1
            out[n] = xxh3(text, size)
        else:
            out[n] = key_of(cnp.PyArray_GETITEM(array, <char*>item))
        item += width
    return keys


def keys_of_string_dtype(cnp.ndarray array):
    """The array is flat and contiguous."""
    keys = np.empty(cnp.PyArray_SIZE(array), np.uint64)
    cdef uint64_t[::1] out = keys
    cdef const char* items = <const char*>cnp.PyArray_DATA(array)
    cdef Py_ssize_t n, width = cnp.PyArray_ITEMSIZE(array)
    cdef npy_static_string text
    cdef bint has_missing = False
    cdef void* allocator = lock_strings(<void*>cnp.PyArray_DESCR(array))
    for n in range(out.shape[0]):
        if has_missing := load_string(allocator, items + n * width, &text):
            break
        out[n] = xxh3(text.buf, text.size)
    unlock_strings(allocator)
    # A missing value stands for the dtype's `na_object`, which may be a string.
    return keys_of_objects(array.tolist()) if has_missing else keys


def keys_of_slices(const unsigned char[::1] data, const int64_t[::1] offsets):
    """String n is `data[offsets[n]:offsets[n + 1]]`, as in Arrow."""
    keys = np.empty(offsets.shape[0] - 1, np.uint64)
    cdef uint64_t[::1] out = keys
    cdef int64_t start, end
    cdef Py_ssize_t n
    for n in range(out.shape[0]):
        start, end = offsets[n], offsets[n + 1]
        if not 0 <= start <= end <= data.shape[0]:
            raise ValueError(f"string {n} of the column lies outside the column's data")
        out[n] = xxh3(<const char*>&data[0] + start, end - start)
    return keys


cdef inline size_t encode(const uint32_t* characters, size_t count, char* out) noexcept:
    """Writes UTF-8, and gives its size. Python's encoder would need an object for each string."""
    cdef uint32_t each, seen = 0
    cdef size_t n, more, size = 0
    for n in range(count):
        seen |= characters[n]
        out[n] = <char>characters[n]
    if seen < 0x80:
        return count
    for n in range(count):
        each = characters[n]
        if each < 0x80:
            out[size] = <char>each
            size += 1
            continue
        if 0xD800 <= each < 0xE000 or each > 0x10FFFF:
            return NOT_TEXT
        more = 1 + (each >= 0x800) + (each >= 0x10000)
        out[size] = <char>(0xFF80 >> more | each >> 6 * more)
        size += 1
        while more:
            more -= 1
            out[size] = <char>(0x80 | each >> 6 * more & 0x3F)
            size += 1
    return size


cdef inline uint64_t key_of(value) except? 0:
    cdef int overflow
    cdef long long key
    if isinstance(value, str):
        if PyUnicode_IS_COMPACT_ASCII(value):
            return xxh3(<const char*>PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value))
        value = PyUnicode_AsUTF8String(value)
    if isinstance(value, bytes):
        return xxh3(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value))
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            is_missing = isinstance(value, float) and value != value
            kind = "NaN, which marks a missing value" if is_missing else type(value).__name__
            raise TypeError(f"keys must be integers or strings, not {kind}")
        value = operator.index(value)
    key = PyLong_AsLongLongAndOverflow(value, &overflow)
    if not overflow:
        return key
    if overflow < 0 or value.bit_length() > 64:
        raise ValueError(f"key {value} does not fit in 64 bits")
    return value
