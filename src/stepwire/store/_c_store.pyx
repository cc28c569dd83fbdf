"""The adapter for a store behind the C table of store.h, which takes the GIL only to report."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from csrc.base cimport Array
from csrc.kernels cimport Step
from csrc.merge cimport Merged
from stepwire.store._store cimport PluginStore, Storage
from stepwire.wire._codes cimport Code

from stepwire.store._capabilities import of_methods
from stepwire.wire._errors import error
from stepwire.wire._messages import encode

cdef extern from "stepwire/store.h" nogil:
    const uint32_t STEPWIRE_STORE_VERSION
    const uint32_t STEPWIRE_STORE_VERSION_2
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

    ctypedef void stepwire_store_visitor(void*, const char*, const void*, size_t) noexcept nogil

    ctypedef struct stepwire_store_2:
        stepwire_store base
        int assign(void*, const uint64_t*, size_t, const float*, int, char*) noexcept nogil
        int erase(void*, const uint64_t*, size_t, char*) noexcept nogil
        int count_rows(void*, uint64_t*, char*) noexcept nogil
        int save_state(void*, const char*, const void*, size_t, char*) noexcept nogil
        int list_tables(void*, stepwire_store_visitor*, void*, char*) noexcept nogil


def is_capsule(store):
    """Whether `store` is a capsule made for store.h."""
    return PyCapsule_IsValid(store, STEPWIRE_STORE_CAPSULE)


cdef void add_state(
    void* states, const char* name, const void* state, size_t size
) noexcept with gil:
    (<dict>states)[name.decode("utf-8", "replace")] = (<const char*>state)[:size] if size else b""


cdef class CStorage(Storage):
    cdef object capsule
    cdef stepwire_store_2 functions  # What a store of version 1 lacks is NULL.
    cdef Array[float] aligned_rows
    cdef char cause[STEPWIRE_STORE_ERROR_BYTES]

    def __init__(self, capsule):
        cdef void* given = PyCapsule_GetPointer(capsule, STEPWIRE_STORE_CAPSULE)
        cdef uint32_t version = (<stepwire_store*>given).version
        if version == STEPWIRE_STORE_VERSION:
            self.functions.base = (<stepwire_store*>given)[0]
        elif version == STEPWIRE_STORE_VERSION_2:
            self.functions = (<stepwire_store_2*>given)[0]
        else:
            raise ValueError(
                f"the store was built for version {version} of store.h, and this stepwire has "
                f"versions 1 and {STEPWIRE_STORE_VERSION_2}; build it against "
                "stepwire.get_include()"
            )
        cdef const stepwire_store* base = &self.functions.base
        if NULL in (<void*>base.open, <void*>base.pull, <void*>base.apply, <void*>base.close):
            raise ValueError("the store must set all of open, pull, apply and close")
        is_set = {
            "assign": self.functions.assign != NULL,
            "delete": self.functions.erase != NULL,
            "count_rows": self.functions.count_rows != NULL,
            "save_state": self.functions.save_state != NULL,
            "list_tables": self.functions.list_tables != NULL,
        }
        self.capsule, self.capabilities = capsule, of_methods(set(filter(is_set.get, is_set)))

    def open(self, str name, settings, clock=0, skipped=0):
        return CStore(self, name, settings)

    def save_state(self, str name, bytes state not None):
        cdef bytes utf8 = name.encode()
        cdef const char* name_text = utf8
        cdef const char* data = state
        cdef size_t size = len(state)
        cdef int failed
        with nogil:
            failed = self.functions.save_state(
                self.functions.base.context, name_text, data, size, self.cause
            )
        self.check(failed, "save_state", name)

    def list_tables(self):
        cdef dict states = {}
        cdef int failed
        with nogil:
            failed = self.functions.list_tables(
                self.functions.base.context, <stepwire_store_visitor*>add_state, <void*>states,
                self.cause,
            )
        self.check(failed, "list_tables", None)
        return states

    cdef str explain(self, str operation, str table):
        self.cause[STEPWIRE_STORE_ERROR_BYTES - 1] = 0
        cause = self.cause.decode("utf-8", "replace") or "it gave no cause"
        self.cause[0] = 0
        where = "" if table is None else f" on table {table!r}"
        return f"the store's {operation}() failed{where}: {cause}"

    cdef check(self, int failed, str operation, str table):
        if failed:
            raise error(Code.STORE_FAILED, self.explain(operation, table))


cdef class CStore(PluginStore):
    cdef CStorage owner
    cdef const stepwire_store_2* functions
    cdef void* table

    def __init__(self, CStorage storage not None, str name, settings):
        super().__init__(storage, name, settings.dim)
        self.owner, self.functions = storage, &storage.functions
        if "\0" in name:
            raise error(Code.STORE_FAILED, f"a C store cannot have a NUL in the name {name!r}")
        cdef bytes utf8 = name.encode(), json = encode(settings)
        cdef const char* name_text = utf8
        cdef const char* json_text = json
        cdef int failed
        with nogil:
            failed = self.functions.base.open(
                self.functions.base.context, name_text, self.dim, json_text, &self.table,
                &self.first_clock, storage.cause,
            )
        storage.check(failed, "open", name)
        if not 0 <= self.first_clock <= 2**62:
            self.close()
            raise error(Code.STORE_FAILED, f"the store gave the clock {self.first_clock}")

    cdef Code fail(self, const char* operation, Code code) noexcept with gil:
        self.failure = self.owner.explain(operation.decode(), self.name)
        return code

    cdef Code lack_memory(self, size_t rows) noexcept with gil:
        self.failure = f"the server has no memory to pass {rows:,} rows to or from its store"
        return Code.OUT_OF_MEMORY

    cdef Code pull(
        self, const uint64_t* keys, size_t count, bint initial, char* out
    ) noexcept nogil:
        cdef bint aligned = <uintptr_t>out % sizeof(float) == 0
        if not aligned and not self.owner.aligned_rows.reserve(count * self.dim):
            return self.lack_memory(count)
        cdef float* rows = <float*>out if aligned else self.owner.aligned_rows.data()
        if count and self.functions.base.pull(
            self.table, keys, count, initial, rows, self.owner.cause
        ):
            return self.fail(b"pull", Code.STORE_FAILED)
        if not aligned:
            memcpy(out, rows, count * self.dim * sizeof(float))
        return Code.OK

    cdef Code apply(self, const Merged* merge, const Step* step) noexcept nogil:
        cdef const float* grads = merge.means(step.divisor)
        if not grads:
            return self.lack_memory(merge.size())
        if self.functions.base.apply(
            self.table, merge.keys(), merge.size(), grads, step.clock, step.learning_rate,
            self.owner.cause,
        ):
            return self.fail(b"apply", Code.APPLY_FAILED)
        return Code.OK

    def _assign(self, const uint64_t[::1] keys, const float[:, ::1] rows, bint replace):
        cdef int failed
        with nogil:
            failed = self.functions.assign(
                self.table, &keys[0], keys.shape[0], &rows[0, 0], replace, self.owner.cause
            )
        self.owner.check(failed, "assign", self.name)

    def _delete(self, const uint64_t[::1] keys):
        cdef int failed
        with nogil:
            failed = self.functions.erase(self.table, &keys[0], keys.shape[0], self.owner.cause)
        self.owner.check(failed, "erase", self.name)

    def _count_rows(self):
        cdef uint64_t count = 0
        cdef int failed
        with nogil:
            failed = self.functions.count_rows(self.table, &count, self.owner.cause)
        self.owner.check(failed, "count_rows", self.name)
        if count > 2**40:
            raise error(Code.STORE_FAILED, f"the store counted {count:,} rows")
        return count

    def close(self):
        with nogil:
            self.functions.base.close(self.table)
