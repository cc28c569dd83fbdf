"""The binding of the C++ table."""

cimport csrc.kernels as native
cimport cython
from libc.stdint cimport SIZE_MAX, int64_t, uint64_t

from csrc.api cimport decoded
from csrc.base cimport Budget, span
from csrc.kernels cimport InitializerKind, OptimizerKind, Step
from csrc.merge cimport Merge, Merged
from csrc.table cimport (
    STEPWIRE_ADAM_LATE_EPS, STEPWIRE_ADAMW, STEPWIRE_FTRL, Digest, StepResult, Table, TableChange,
    TableOptions, TableSettings, explain_overflow, floats_per_row, reserve_step, table_settings,
    write_step,
)
from stepwire.store._store cimport Storage, Store
from stepwire.wire._codes cimport Code

import os

from stepwire.store import _settings
from stepwire.store._capabilities import Capability
from stepwire.wire._errors import error

cdef enum:
    SEGMENT_BYTES = 64 << 10


def supported_kernels():
    """The instruction sets that this CPU can run, widest first."""
    names = []
    while native.supported_kernels(len(names)):
        names.append(native.supported_kernels(len(names)).name.decode())
    return names


def active_kernels():
    """The instruction set in use. Raises if STEPWIRE_KERNELS asks for another."""
    active = native.kernels().name.decode()
    wanted = os.environ.get("STEPWIRE_KERNELS") or active
    if wanted != active:
        raise ValueError(
            f"STEPWIRE_KERNELS is {wanted!r}, but {active!r} is in use; set it before the process "
            f"starts, to one of {supported_kernels()}"
        )
    return active


_OPTIMIZERS = {
    _settings.SGD: <int>OptimizerKind.kSgd,
    _settings.Adagrad: <int>OptimizerKind.kAdagrad,
    _settings.RowwiseAdagrad: <int>OptimizerKind.kRowwiseAdagrad,
    _settings.Adam: <int>OptimizerKind.kAdam,
    _settings.GroupAdagrad: <int>OptimizerKind.kGroupAdagrad,
    _settings.GroupAdam: <int>OptimizerKind.kGroupAdam,
    _settings.AdamW: STEPWIRE_ADAMW,
    _settings.Ftrl: STEPWIRE_FTRL,
}
_INITIALIZERS = {
    _settings.Zeros: <int>InitializerKind.kConstant,
    _settings.Constant: <int>InitializerKind.kConstant,
    _settings.Uniform: <int>InitializerKind.kUniform,
    _settings.Normal: <int>InitializerKind.kNormal,
}


cdef int optimizer_kind(optimizer) except -1:
    if isinstance(optimizer, _settings.StoreOptimizer):
        raise error(
            Code.UNSUPPORTED,
            f"only a plug-in store can run StoreOptimizer({optimizer.name!r}), and neither the "
            "native table nor a Geo rank; choose one of stepwire's optimizers",
        )
    if getattr(optimizer, "late_eps", False):
        return STEPWIRE_ADAM_LATE_EPS
    return _OPTIMIZERS[type(optimizer)]


cdef TableOptions options_of(settings) except *:
    """The settings as the C interface has them, where a field that does not apply is 0."""
    optimizer, initializer, admission = settings.optimizer, settings.initializer, settings.admission
    fields = {
        "dim": settings.dim,
        "optimizer": optimizer_kind(optimizer),
        "initializer": _INITIALIZERS[type(initializer)],
        "evict_after": settings.evict_after or 0,
        "min_count": getattr(admission, "n", 0),
        "probability": getattr(admission, "p", 0),
        "probability_seed": getattr(admission, "seed", 0),
    }
    fields["beta1"], fields["beta2"] = getattr(optimizer, "betas", (0, 0))
    for name in ("initial_accumulator", "eps", "l1", "l2", "l21", "weight_decay"):
        fields[name] = getattr(optimizer, name, 0)
    fields["eps"] = getattr(optimizer, "beta", fields["eps"])
    fields["seed"] = _settings.seed_of(initializer, "")[0]
    for name in ("value", "low", "high", "std"):
        fields[name] = getattr(initializer, name, 0)
    return fields


cdef TableSettings converted(str name, settings) except *:
    cdef TableOptions options = options_of(settings)
    seed_name = _settings.seed_of(settings.initializer, name)[1]
    cdef TableSettings result = table_settings(name.encode(), options)
    result.initializer = table_settings(seed_name.encode(), options).initializer
    return result


def slot_floats(settings):
    """How many floats the optimizer keeps for each row."""
    cdef OptimizerKind kind = table_settings(b"", options_of(settings)).optimizer.kind
    return floats_per_row(kind, settings.dim) - settings.dim


cdef class NativeStorage(Storage):
    """What one server's native tables share: `max_memory`, and the threads that call help().

    A `max_memory` that `is_default` only stops tables from growing, and refuses no stored ones.
    """

    def __cinit__(self, max_memory, bint is_default=False):
        self.max_memory, self.is_default = max_memory, is_default
        self.capabilities = ~Capability.SAVE_STATE
        if max_memory is not None:
            self.shared.budget.limit = max_memory
            self.shared.budget.stored_limit = SIZE_MAX if is_default else max_memory

    def open(self, str name, settings, int64_t clock=0, int64_t skipped=0):
        return NativeStore(name, settings, self, clock - skipped, skipped)

    def check_recovered(self):
        if not self.shared.budget.holds_stored():
            raise error(
                Code.OUT_OF_MEMORY,
                f"the tables in the data directory do not fit, as {self.describe_limit()}; start "
                "the server with as much as it ran with",
            )

    def help(self):
        with nogil:
            self.shared.threads.help()

    def stop(self):
        self.shared.threads.stop()

    cdef str describe_limit(self):
        origin = " (the default for its container or machine)" if self.is_default else ""
        return f"max_memory is {self.shared.budget.limit:,}{origin}"


# The table gives its memory back to the budget, so the collector must not take that away first.
@cython.no_gc_clear
cdef class NativeStore(Store):
    def __cinit__(
        self, str name, settings, NativeStorage storage not None, int64_t clock, int64_t skipped
    ):
        self.storage, self.settings = storage, settings
        self.first_clock, self.first_skipped = clock, skipped
        self.converted = converted(name, settings)
        self.table = new Table(self.converted, clock, &storage.shared)

    def __dealloc__(self):
        del self.table

    def discard(self):
        self.is_discarded = True
        if self.snapshots:
            return
        cdef Table* empty = new Table(self.converted, 0, &self.storage.shared)
        with nogil:
            del self.table
        self.table = empty

    cdef Code apply(self, const Merged* merge, const Step* step) noexcept nogil:
        cdef TableChange change = TableChange(self.table, <Merged*>merge, step[0])
        cdef size_t refuser
        cdef StepResult result = reserve_step(span[TableChange](&change, 1), &refuser, False)
        if result != StepResult.kReserved:
            return self.refuse_step(result)
        write_step(span[TableChange](&change, 1))
        return Code.OK

    def undo_step(self):
        cdef bint is_undone
        with nogil:
            is_undone = self.table.undo_step()
        if not is_undone:
            raise MemoryError

    def release_undo(self):
        self.table.undo_record().release()

    cdef Code refuse_step(self, StepResult result) noexcept with gil:
        if result == StepResult.kNoMemory:
            self.failure = self.explain_shortage()
            return Code.OUT_OF_MEMORY
        self.failure = decoded(explain_overflow(self.table[0]))
        return Code.NOT_FINITE

    cdef str explain_shortage(self):
        cdef Budget* budget = &self.storage.shared.budget
        cdef size_t wanted = self.table.bytes_wanted()
        held = f"its tables hold {budget.used:,} bytes, this one {self.rows:,} rows"
        # The index grows by segments, and may have lacked the room for one more.
        if budget.used + wanted + SEGMENT_BYTES > budget.limit:
            wanted = max(wanted, budget.limit - min(budget.used, budget.limit) + 1)
            more = f"at least {wanted:,} more bytes" if wanted > 1 else "more memory"
            limit = self.storage.describe_limit()
            shortage = f"the server needs {more} for it, but {held}, and {limit}"
        else:
            shortage = f"the server's container or machine has no memory for more rows ({held})"
        return f"{shortage}, so no row was changed; give it more, add shards, or set evict_after"

    def reserve_assign(
        self, const uint64_t[::1] keys, const float[:, ::1] values, bint replace,
        bint keeps_slots=False,
    ):
        """A key's values are its weights, or those and its slots."""
        cdef ReservedAssign reserved = ReservedAssign()
        cdef bint fitted
        if values.shape[1] - self.converted.dim not in (0, slot_floats(self.settings)):
            raise ValueError(f"{values.shape[1]} values make no row of this table")
        reserved.store, reserved.values, reserved.replace = self, values, replace
        reserved.keeps_slots = keeps_slots
        reserved.rows.scratch.count_in(&self.storage.shared.budget)
        with nogil:
            fitted = reserved.rows.keep_last(
                &keys[0], &values[0, 0], keys.shape[0], values.shape[1]
            ) and self.table.reserve_assign(reserved.rows)
        if not fitted:
            reserved.rows.scratch.count_in(NULL)
            raise error(Code.OUT_OF_MEMORY, f"cannot assign: {self.explain_shortage()}")
        return reserved

    def delete(self, const uint64_t[::1] keys):
        with nogil:
            self.table.erase(&keys[0], keys.shape[0])

    @property
    def rows(self):
        return self.table.size()

    @property
    def bytes(self):
        return self.table.bytes()

    def digest(self):
        """Two 64-bit sums, of the whole table at once."""
        cdef Digest digest
        with nogil:
            digest = self.table.digest()
        return digest.high, digest.low


cdef class ReservedAssign:
    """Rows for which a table has taken the memory. A call writes them."""

    cdef NativeStore store
    cdef const float[:, ::1] values  # `rows` points into this array.
    cdef Merge rows
    cdef bint replace, keeps_slots

    def __call__(self):
        with nogil:
            self.store.table.write_assign(self.rows, self.replace, self.keeps_slots)
        # The collector may free this object on a thread that must leave the budget alone.
        self.rows.scratch.count_in(NULL)
