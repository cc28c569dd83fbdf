"""The adapter for a store behind the C table of store.h. It takes the GIL only to report."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from csrc.base cimport Array
from csrc.kernels cimport Step
from csrc.merge cimport Merge
from stepwire.store._store cimport Store
from stepwire.wire._codes cimport Code

from stepwire.wire._errors import error
from stepwire.wire._messages import encode

cdef extern from "stepwire/store.h" nogil:
    const uint32_t STEPWIRE_STORE_VERSION
    const char* STEPWIRE_STORE_CAPSULE
    enum:
        STEPWIRE_STORE_ERROR_BYTES

    ctypedef struct stepwire_store:
        uint32_t version
        void* context
        int open(void*, const char*, uint32_t, const char*, void**, int64_t*, char*) noexcept nogil
        int pull(void*, const uint64_t*, size_t, int, float*, char*) noexcept nogil
        int apply(
            void*, const uint64_t*, size_t, const float*, int64_t, float, char*
        ) noexcept nogil
        void close(void*) noexcept nogil


cdef const stepwire_store* functions_of(capsule) except NULL:
    return <const stepwire_store*>PyCapsule_GetPointer(capsule, STEPWIRE_STORE_CAPSULE)


def check_capsule(store):
    """Whether `store` is a capsule made for store.h. Raises if it is one that cannot be used."""
    if not PyCapsule_IsValid(store, STEPWIRE_STORE_CAPSULE):
        return False
    cdef const stepwire_store* functions = functions_of(store)
    if functions.version != STEPWIRE_STORE_VERSION:
        raise ValueError(
            f"the store was built for version {functions.version} of store.h, and this stepwire "
            f"has version {STEPWIRE_STORE_VERSION}; build it against stepwire.get_include()"
        )
    if NULL in (
        <void*>functions.open, <void*>functions.pull, <void*>functions.apply, <void*>functions.close
    ):
        raise ValueError("the store must set all of open, pull, apply and close")
    return True


cdef class CStore(Store):
    cdef object capsule
    cdef const stepwire_store* functions
    cdef void* table
    cdef str name
    cdef uint32_t dim
    cdef Array[float] scratch
    cdef char cause[STEPWIRE_STORE_ERROR_BYTES]

    def __cinit__(self, capsule, str name, settings):
        self.capsule, self.name, self.dim = capsule, name, settings.dim
        self.functions = functions_of(capsule)
        if "\0" in name:
            raise error(Code.STORE_FAILED, f"a C store cannot have a NUL in the name {name!r}")
        cdef bytes utf8 = name.encode(), json = encode(settings)
        cdef const char* name_text = utf8
        cdef const char* json_text = json
        cdef int failed
        with nogil:
            failed = self.functions.open(
                self.functions.context, name_text, self.dim, json_text, &self.table,
                &self.first_clock, self.cause,
            )
        if failed:
            self.explain(b"open")
            raise error(Code.STORE_FAILED, self.failure)
        if not 0 <= self.first_clock <= 2**62:
            self.close()
            raise error(Code.STORE_FAILED, f"the store gave the clock {self.first_clock}")

    cdef void explain(self, const char* operation) noexcept with gil:
        self.cause[STEPWIRE_STORE_ERROR_BYTES - 1] = 0
        cause = self.cause.decode("utf-8", "replace") or "it gave no cause"
        self.cause[0] = 0
        self.failure = f"the store's {operation.decode()}() failed on table {self.name!r}: {cause}"

    cdef bint reserve(self, size_t rows) noexcept nogil:
        if self.scratch.reserve(rows * self.dim):
            return True
        with gil:
            self.failure = f"the server has no memory to pass {rows:,} rows to or from its store"
        return False

    cdef Code pull(
        self, const uint64_t* keys, size_t count, bint initial, char* out
    ) noexcept nogil:
        cdef bint aligned = <uintptr_t>out % sizeof(float) == 0
        if not aligned and not self.reserve(count):
            return Code.OUT_OF_MEMORY
        cdef float* rows = <float*>out if aligned else self.scratch.data()
        if count and self.functions.pull(self.table, keys, count, initial, rows, self.cause):
            self.explain(b"pull")
            return Code.STORE_FAILED
        if not aligned:
            memcpy(out, rows, count * self.dim * sizeof(float))
        return Code.OK

    cdef Code apply(self, const Merge* merge, const Step* step) noexcept nogil:
        if not self.reserve(merge.size()):
            return Code.OUT_OF_MEMORY
        merge.write_means(step.divisor, self.scratch.data())
        if self.functions.apply(
            self.table, merge.keys(), merge.size(), self.scratch.data(), step.clock,
            step.learning_rate, self.cause,
        ):
            self.explain(b"apply")
            return Code.APPLY_FAILED
        return Code.OK

    def close(self):
        with nogil:
            self.functions.close(self.table)
