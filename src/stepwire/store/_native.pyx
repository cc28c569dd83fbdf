"""The binding of the C++ table."""

cimport csrc.kernels as native
cimport cython
from libc.stdint cimport SIZE_MAX, int64_t, uint32_t, uint64_t

from csrc.kernels cimport InitializerKind, OptimizerKind, Step
from csrc.merge cimport Merge
from csrc.table cimport (
    Admission, Budget, Digest, Table, TableSettings, floats_per_row, kPartEntriesMax
)
from stepwire.store._store cimport Store
from stepwire.wire._codes cimport Code

import hashlib
import os
import secrets

import numpy as np

from stepwire.store import _settings
from stepwire.wire._errors import error

cdef enum:
    # Lists some 45,000 keys, which holds the loop for well under a millisecond.
    PARTS_AT_ONCE = 16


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


cdef uint64_t seed_for(str table, uint64_t seed) except? 0:
    digest = hashlib.blake2b(f"{seed}:{table}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


cdef native.Initializer native_initializer(str table, object given) except *:
    if isinstance(given, _settings.Normal):
        return native.Initializer(
            InitializerKind.kNormal, seed_for(table, given.seed), 0, 0, given.std
        )
    if isinstance(given, _settings.Uniform):
        return native.Initializer(
            InitializerKind.kUniform, seed_for(table, given.seed), given.low, given.high, 0
        )
    return native.Initializer(InitializerKind.kConstant, 0, getattr(given, "value", 0), 0, 0)


cdef native.Optimizer native_optimizer(object given) except *:
    cdef OptimizerKind kind = <OptimizerKind><int>{
        _settings.SGD: <int>OptimizerKind.kSgd,
        _settings.Adagrad: <int>OptimizerKind.kAdagrad,
        _settings.RowwiseAdagrad: <int>OptimizerKind.kRowwiseAdagrad,
        _settings.Adam: <int>OptimizerKind.kAdam,
        _settings.GroupAdagrad: <int>OptimizerKind.kGroupAdagrad,
        _settings.GroupAdam: <int>OptimizerKind.kGroupAdam,
    }[type(given)]
    beta1, beta2 = getattr(given, "betas", (0, 0))
    initial, eps, l1, l2, l21 = [
        getattr(given, name, 0) for name in ("initial_accumulator", "eps", "l1", "l2", "l21")
    ]
    return native.Optimizer(kind, initial, eps, beta1, beta2, l1, l2, l21)


def slot_floats(settings):
    """How many floats the optimizer keeps for each row."""
    return floats_per_row(native_optimizer(settings.optimizer).kind, settings.dim) - settings.dim


cdef Admission native_admission(str table, object given) except *:
    if isinstance(given, _settings.Probability):
        return Admission(1, given.p, seed_for(table, given.seed))
    return Admission(getattr(given, "n", 1), 1, 0)


cdef class NativeStorage:
    """What one server's native tables share: `max_memory`, and the threads that call help()."""

    def __cinit__(self, max_memory):
        if max_memory is not None:
            self.budget.limit = max_memory

    def open(self, str name, settings, int64_t clock=0):
        return NativeStore(name, settings, self, clock)

    def help(self):
        with nogil:
            self.crew.help()

    def stop(self):
        self.crew.stop()


# The table gives its memory back to the budget, so the collector must not take that away first.
@cython.no_gc_clear
cdef class NativeStore(Store):
    def __cinit__(self, str name, settings, NativeStorage storage not None, int64_t clock):
        self.storage = storage
        self.first_version = secrets.randbits(62)  # Not that of one before a load or a restart.
        self.settings = settings
        self.first_clock = clock
        self.converted = TableSettings(
            settings.dim,
            native_optimizer(settings.optimizer),
            native_initializer(name, settings.initializer),
            native_admission(name, settings.admission),
            settings.evict_after or 0,
        )
        self.table = new Table(self.converted, clock, &storage.crew, &storage.budget)

    def __dealloc__(self):
        del self.table

    def discard(self):
        """Frees the rows now, and on this thread, which must be the one that owns the budget."""
        cdef Table* empty = new Table(self.converted, 0, &self.storage.crew, &self.storage.budget)
        self.first_version = self.version + 1
        with nogil:
            del self.table
        self.table = empty

    cdef void locate(
        self, const uint64_t* keys, size_t count, bint for_step, uint32_t* places
    ) noexcept nogil:
        self.table.locate(keys, count, for_step, places)

    cdef Code gather(
        self, const uint64_t* keys, const uint32_t* places, size_t count, bint initial, char* out
    ) noexcept nogil:
        self.table.gather(keys, places, count, initial, out)
        return Code.OK

    cdef Code apply(self, const Merge* merge, const Step* step) noexcept nogil:
        if self.table.apply(merge[0], step[0]):
            return Code.OK
        with gil:
            self.failure = self.explain_shortage()
        return Code.OUT_OF_MEMORY

    cdef str explain_shortage(self):
        cdef Budget* budget = &self.storage.budget
        cdef size_t wanted = self.table.bytes_wanted()
        held = f"its tables hold {budget.used:,} bytes, this one {self.rows:,} rows"
        if budget.limit == SIZE_MAX:
            shortage = f"the server's machine has no memory for more rows ({held})"
        else:
            # What stopped it, if not the rows, is the index's next 64 KiB.
            wanted = max(wanted, budget.limit - budget.used + 1)
            shortage = (
                f"the server needs at least {wanted:,} more bytes for it, but {held}, and "
                f"max_memory is {budget.limit:,}"
            )
        return f"{shortage}, so no row was changed; give it more, add shards, or set evict_after"

    def assign(self, const uint64_t[::1] keys, const float[:, ::1] values, bint replace):
        cdef bint fitted
        with nogil:
            fitted = self.table.assign(&keys[0], &values[0, 0], keys.shape[0], replace)
        if not fitted:
            raise error(Code.OUT_OF_MEMORY, f"cannot assign: {self.explain_shortage()}")

    def delete(self, const uint64_t[::1] keys):
        with nogil:
            self.table.erase(&keys[0], keys.shape[0])

    @property
    def rows(self):
        return self.table.size()

    @property
    def bytes(self):
        return self.table.bytes()

    @property
    def version(self):
        """While this stays the same, so do the rows, and each is on exactly one page."""
        return self.first_version + self.table.version()

    @property
    def pages(self):
        return (self.table.parts() + PARTS_AT_ONCE - 1) // PARTS_AT_ONCE

    def keys_on(self, size_t page):
        keys = np.empty(PARTS_AT_ONCE * kPartEntriesMax, np.uint64)
        cdef uint64_t[::1] view = keys
        cdef size_t part, count = 0
        cdef size_t first = min(page, self.table.parts()) * PARTS_AT_ONCE
        with nogil:
            for part in range(first, min(first + PARTS_AT_ONCE, self.table.parts())):
                count += self.table.list_keys(part, &view[count])
        return keys[:count]

    def digest(self):
        """Two 64-bit sums. Any thread may call this, while nothing changes the table."""
        cdef Digest digest
        with nogil:
            digest = self.table.digest()
        return digest.high, digest.low
