"""What the server needs from its storage, and from the store of each table in it.

A method that only some stores have is called only where the storage states its capability.
"""

from libc.stdint cimport int64_t, uint32_t, uint64_t

from csrc.base cimport Profile
from csrc.kernels cimport Step
from csrc.merge cimport Merge, Merged
from csrc.table cimport StepResult
from stepwire.wire._codes cimport Code

from functools import partial

import numpy as np

from stepwire.store._capabilities import not_offered
from stepwire.wire._errors import error


cdef extern from *:
    const size_t kPreImageBytesMax "stepwire::Watching::kPreImageBytesMax"

PRE_IMAGE_BYTES_MAX = kPreImageBytesMax


cdef class Storage:
    """Opens the stores of one server's tables, and counts that server's memory."""

    def open(self, str name, settings, int64_t clock=0, int64_t skipped=0):
        """An empty store at this clock, or the durable one of that name, at its own."""
        raise NotImplementedError

    def require(self, capability, table=None):
        if capability not in self.capabilities:
            raise not_offered(capability, table)

    def save_state(self, str name, bytes state):
        raise NotImplementedError

    def list_tables(self):
        """The saved states, by their tables' names."""
        raise NotImplementedError

    def set_recovering(self, bint recovering):
        """While it is set, changes may pass `max_memory`. Call check_recovered() after each."""
        self.shared.budget.recovering = recovering

    def check_recovered(self):
        """Raises if the tables do not fit."""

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

    @property
    def steps(self):
        """How many steps all the tables have had since the start."""
        return self.shared.watching.steps

    @property
    def is_full_of_pre_images(self):
        return self.shared.watching.is_full()

    @property
    def is_out_of_room(self):
        """Whether the pre-images take more than the tables leave."""
        return self.shared.watching.is_out_of_room()

    def allows(self, size_t more_bytes):
        """Whether the tables may grow by so much."""
        return self.shared.budget.allows(more_bytes)

    def lift_stored_limit(self):
        """From now on, whoever installs tables checks that they fit `max_memory`."""
        self.shared.budget.stored_limit = <size_t>-1

    def has_scratch_for(self, size_t more_bytes):
        return not more_bytes or self.shared.budget.has_room(more_bytes)

    @property
    def snapshot_bytes(self):
        return <size_t>self.shared.watching.bytes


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

    cdef Code refuse_step(self, StepResult result) noexcept with gil:
        """Sets `failure` for a step that its table could not reserve."""
        return Code.UNSUPPORTED

    def apply_empty_step(self, int64_t clock, uint32_t dim):
        cdef Merge nothing
        cdef Step step = Step(clock, 0, 1, False, False, False)
        if not nothing.keep_last(NULL, NULL, 0, dim):
            raise MemoryError
        cdef Code code = self.apply(&nothing, &step)
        if code != Code.OK:
            raise error(code, f"an empty step could not be applied: {self.failure}")

    def reserve_assign(self, keys, values, bint replace, bint keeps_slots=False):
        """Returns the function that writes the rows, which must then be called."""
        raise NotImplementedError

    def assign(self, keys, values, bint replace, bint keeps_slots=False):
        self.reserve_assign(keys, values, replace, keeps_slots)()

    def delete(self, keys):
        raise NotImplementedError

    def undo_step(self):
        """Takes back the last step, which was undoable."""
        raise NotImplementedError

    def release_undo(self):
        """Frees what undo_step() would need."""

    def discard(self):
        """Frees the rows, once no snapshot has them."""
        raise NotImplementedError

    @property
    def rows(self):
        raise NotImplementedError

    @property
    def bytes(self):
        raise NotImplementedError

    def bytes_for(self, size_t rows):
        """At least this many more bytes are needed to have so many rows in all."""
        return self.table.bytes_for(rows)

    def close(self):
        """The server has stopped."""


cdef class PluginStore(Store):
    """What is common to the adapters, whose methods raise `store_failed`."""

    def __init__(self, Storage storage not None, str name, uint32_t dim):
        self.storage, self.name, self.dim = storage, name, dim

    def reserve_assign(self, keys, values, bint replace, bint keeps_slots=False):
        # Of a repeated key, the last row counts.
        unique, places = np.unique(keys[::-1], return_index=True)
        if not len(unique):
            return lambda: None
        return partial(self._assign, unique, values[::-1][places], replace)

    def delete(self, keys):
        if len(keys):
            self._delete(keys.copy())

    @property
    def rows(self):
        return self._count_rows()
