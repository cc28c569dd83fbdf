"""The binding of the C++ table."""

from libc.stdint cimport uint64_t

cimport csrc.kernels as native
from csrc.base cimport Crew
from csrc.kernels cimport InitializerKind, OptimizerKind, Step
from csrc.merge cimport Merge
from csrc.table cimport Digest, Table, TableSettings
from stepwire.store._store cimport Store
from stepwire.wire._codes cimport Code

import hashlib
import os

from stepwire.store import _settings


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
        _settings.Adam: <int>OptimizerKind.kAdam,
    }[type(given)]
    beta1, beta2 = getattr(given, "betas", (0, 0))
    return native.Optimizer(
        kind, getattr(given, "initial_accumulator", 0), getattr(given, "eps", 0), beta1, beta2
    )


cdef class Helpers:
    """Shares large pulls and steps among the threads that call help(), until stop()."""

    cdef Crew crew

    def help(self):
        with nogil:
            self.crew.help()

    def stop(self):
        self.crew.stop()


cdef class NativeStore(Store):
    cdef Table* table
    cdef Helpers helpers

    def __cinit__(self, str name, settings, Helpers helpers not None):
        self.helpers = helpers
        cdef TableSettings converted = TableSettings(
            settings.dim,
            native_optimizer(settings.optimizer),
            native_initializer(name, settings.initializer),
        )
        self.table = new Table(converted, &helpers.crew)

    def __dealloc__(self):
        del self.table

    cdef Code pull(
        self, const uint64_t* keys, size_t count, bint initial, char* out
    ) noexcept nogil:
        self.table.pull(keys, count, initial, out)
        return Code.OK

    cdef Code apply(self, const Merge* merge, const Step* step) noexcept nogil:
        if self.table.apply(merge[0], step[0]):
            return Code.OK
        with gil:
            self.failure = (
                f"the server has no memory for more than the table's {self.rows:,} rows "
                f"({self.bytes:,} bytes), so no row was changed; give it more, or add shards"
            )
        return Code.OUT_OF_MEMORY

    @property
    def rows(self):
        return self.table.size()

    @property
    def bytes(self):
        return self.table.bytes()

    def digest(self):
        """Two 64-bit sums. Any thread may call this, while no step is being applied."""
        cdef Digest digest
        with nogil:
            digest = self.table.digest()
        return digest.high, digest.low
