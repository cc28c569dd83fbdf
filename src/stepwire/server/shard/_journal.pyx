"""What a shard tells its journal. Only `Shard` and its `StepWriter` call these methods."""

from libc.stdint cimport int64_t, uint64_t

from csrc.base cimport span
from csrc.table cimport TableChange, write_step
from stepwire.coordinator.native cimport MergedStep


cdef class Journal:
    """This base keeps nothing. It serves a server with no data directory, and one that recovers."""

    def record(self, change, data):
        """Hears of a change other than a step, once nothing can refuse it any more."""

    def record_outcome(self, tables):
        """Hears which tables a change has left with other ids, sessions or repair states."""

    def record_failure(self, cause):
        """Hears that a recorded change could not be written, so that the journal is ahead."""

    cdef bint record_step(self, const MergedStep& step) noexcept nogil:
        """Hears of a step that stores cannot reserve. False if the step must not be written."""
        return True

    cdef void record_and_write(
        self, const MergedStep& step, span[TableChange] changes
    ) noexcept nogil:
        """Takes a reserved step. A journal may record it on one thread while others write it."""
        write_step(changes)

    cdef void record_confirmation(self, uint64_t lead_id, int64_t step) noexcept nogil:
        """As record(), for the `Confirmed` event of a step's first chunk, without the GIL."""
