"""What the server needs from its storage, and from the store of each table in it."""

from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.base cimport Profile
from csrc.kernels cimport Step
from csrc.merge cimport Merge, Merged
from stepwire.wire._codes cimport Code

import numpy as np

from stepwire.wire._errors import error


cdef class Storage:
    """Opens the stores of one server's tables, and counts that server's memory."""

    def open(self, str name, settings):
        raise NotImplementedError

    def limit_total(self, size_t total_bytes):
        """Caps the native tables and the server's scratch together."""
        self.shared.budget.total_limit = total_bytes

    @property
    def table_bytes(self):
        return self.shared.budget.used

    @property
    def seconds(self):
        """Where the server's time has gone; see docs/guides/operating.md."""
        cdef Profile* profile = &self.shared.threads.profile
        return {
            "busy": profile.busy / 1e9,
            "pulling": profile.pulling / 1e9,
            "merging": profile.merging / 1e9,
            "finding": profile.finding / 1e9,
            "writing": profile.writing / 1e9,
            "shared": profile.shared / 1e9,
            "shared_work": <int64_t>profile.shared_work / 1e9,
        }

    @property
    def bytes_in_place(self):
        return self.shared.threads.profile.bytes_in_place

    @property
    def scratch_bytes(self):
        return self.shared.budget.scratch


cdef class Store:
    """After a call that does not return OK, `failure` says why.

    When it was opened, the store had had `first_clock` steps. Its table had skipped `first_skipped`
    more, of which a store hears nothing.
    """

    cdef Code pull(
        self, const uint64_t* keys, size_t count, bint initial, char* out
    ) noexcept nogil:
        """A plug-in store writes a row for each key to `out`, which need not be aligned."""
        return Code.UNSUPPORTED

    cdef Code apply(self, const Merged* merge, const Step* step) noexcept nogil:
        return Code.UNSUPPORTED

    def apply_empty_step(self, int64_t clock, uint32_t dim):
        cdef Merge nothing
        cdef Step step = Step(clock, 0, 1, False, False, False)
        if not nothing.keep_last(NULL, NULL, 0, dim):
            raise MemoryError
        cdef Code code = self.apply(&nothing, &step)
        if code != Code.OK:
            raise error(code, f"an empty step could not be applied: {self.failure}")

    def close(self):
        """The server has stopped."""


cdef class PluginStorage(Storage):
    """The user's own storage. `offers` has the names of the optional operations that it has."""

    def save_state(self, str name, bytes state):
        raise NotImplementedError

    def list_tables(self):
        """The saved states, by their tables' names."""
        raise NotImplementedError


cdef class PluginStore(Store):
    """Checks what is common to the adapters, whose methods raise `store_failed`."""

    def __init__(self, PluginStorage storage not None, str name, uint32_t dim):
        self.storage, self.name, self.dim = storage, name, dim

    def assign(self, keys, values, bint replace, before_write=None):
        self._require("assign")
        if before_write is not None:
            before_write()
        # Of a repeated key, the last row counts.
        unique, places = np.unique(keys[::-1], return_index=True)
        if len(unique):
            self._assign(unique, values[::-1][places], replace)

    def delete(self, keys):
        self._require("delete")
        if len(keys):
            self._delete(keys.copy())

    @property
    def rows(self):
        """None if the store does not count them."""
        return self._count_rows() if "count_rows" in self.storage.offers else None

    def _require(self, str operation):
        if operation not in self.storage.offers:
            raise not_offered(self.name, operation)


def not_offered(str table, str operation):
    return error(
        Code.UNSUPPORTED,
        f"table {table!r} is in a plug-in store that has no {operation}(); add that to the store, "
        "as docs/guides/stores.md describes",
    )
