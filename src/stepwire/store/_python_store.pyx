"""The adapter for a store written in Python, which takes the GIL for each call."""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from csrc.kernels cimport Step
from csrc.merge cimport Merged
from stepwire.store._store cimport PluginStore, Storage
from stepwire.wire._codes cimport Code

import contextlib
import logging

import numpy as np

from stepwire.store._capabilities import of_methods
from stepwire.store._interface import Store
from stepwire.wire import _checks
from stepwire.wire._arrays import as_floats
from stepwire.wire._errors import error

log = logging.getLogger("stepwire")

_OPTIONAL = ("assign", "delete", "count_rows", "save_state", "list_tables")


# Arrays own their memory, so a store that keeps one by mistake cannot read a freed buffer.
cdef object copy_of(const uint64_t* keys, size_t count):
    array = np.empty(count, np.uint64)
    cdef uint64_t[::1] view = array
    memcpy(&view[0], keys, count * sizeof(uint64_t))
    return array


cdef str explain(str operation, str table, raised):
    where = "" if table is None else f" on table {table!r}"
    log.error("the store's %s() failed%s", operation, where, exc_info=raised)
    return f"the store's {operation}() failed{where}: {raised!r}"


@contextlib.contextmanager
def _calling(str operation, str table):
    try:
        yield
    except BaseException as raised:
        raise error(Code.STORE_FAILED, explain(operation, table, raised)) from None


cdef class PythonStorage(Storage):
    cdef object store

    def __init__(self, store):
        self.store = store
        # Any other object may have methods of these names that mean something else.
        optional = _OPTIONAL if isinstance(store, Store) else ()
        self.capabilities = of_methods(
            {name for name in optional if getattr(type(store), name) is not getattr(Store, name)}
        )

    def open(self, str name, settings, clock=0, skipped=0):
        return PythonStore(self, name, settings)

    def save_state(self, str name, bytes state):
        with _calling("save_state", name):
            self.store.save_state(name, state)

    def list_tables(self):
        with _calling("list_tables", None):
            listed = self.store.list_tables()
            return {name: bytes(memoryview(state)) for name, state in listed.items()}


cdef class PythonStore(PluginStore):
    cdef object store

    def __init__(self, PythonStorage storage not None, str name, settings):
        super().__init__(storage, name, settings.dim)
        self.store = storage.store
        fields = settings.to_json()
        # A store with no weight decay need not know the field, which only AdamW has by default.
        if not fields["optimizer"].get("weight_decay") and fields["optimizer"]["type"] != "AdamW":
            fields["optimizer"].pop("weight_decay", None)
        if not fields["optimizer"].get("late_eps"):
            fields["optimizer"].pop("late_eps", None)
        with _calling("open", name):
            clock = self.store.open(name, settings.dim, fields)
            self.first_clock = _checks.integer("the clock that open() returns", clock, 0, 2**62)

    def _assign(self, keys, rows, bint replace):
        with _calling("assign", self.name):
            self.store.assign(self.name, keys, rows, replace)

    def _delete(self, keys):
        with _calling("delete", self.name):
            self.store.delete(self.name, keys)

    def _count_rows(self):
        with _calling("count_rows", self.name):
            return _checks.integer("the count", self.store.count_rows(self.name), 0, 2**40)

    cdef Code pull(
        self, const uint64_t* keys, size_t count, bint initial, char* out
    ) noexcept nogil:
        return self.call_pull(keys, count, initial, out) if count else Code.OK

    cdef Code call_pull(
        self, const uint64_t* keys, size_t count, bint initial, char* out
    ) noexcept with gil:
        cdef const float[:, ::1] view
        try:
            rows = as_floats(self.store.pull(self.name, copy_of(keys, count), initial))
            if rows.shape != (count, self.dim):
                raise ValueError(f"it must return shape {(count, self.dim)}, not {rows.shape}")
            view = rows
        except BaseException as raised:
            self.failure = explain("pull", self.name, raised)
            return Code.STORE_FAILED
        memcpy(out, &view[0, 0], count * self.dim * sizeof(float))
        return Code.OK

    cdef Code apply(self, const Merged* merge, const Step* step) noexcept nogil:
        return self.call_apply(merge, step)

    cdef Code call_apply(self, const Merged* merge, const Step* step) noexcept with gil:
        cdef float[:, ::1] view
        try:
            view = grads = np.empty((merge.size(), self.dim), np.float32)
            merge.write_means(step.divisor, &view[0, 0])
            keys = copy_of(merge.keys(), merge.size())
            self.store.apply(self.name, keys, grads, step.clock, step.learning_rate)
        except BaseException as raised:
            self.failure = explain("apply", self.name, raised)
            return Code.APPLY_FAILED
        return Code.OK

    def close(self):
        self.store.close(self.name)
