"""Times a table's steps, from the first chunk until the step is applied, into a histogram."""

from libc.stdint cimport int64_t

from csrc.system cimport now_ns

# 5, 10, 20 and 50 microseconds, and so on up to 100 seconds.
_BOUNDS_NS = [5_000, *[round(first * 10**power) for power in range(4, 12) for first in (1, 2, 5)]]
del _BOUNDS_NS[BOUNDS:]
BOUNDS_SECONDS = tuple(bound / 1e9 for bound in _BOUNDS_NS)
cdef int64_t bounds_ns[BOUNDS]
bounds_ns[:] = _BOUNDS_NS


cdef class Stopwatch:
    """A stopwatch reads the time twice a step."""

    @property
    def counts(self):
        """The steps between each bound and the one before, and last those above them all."""
        return self.buckets

    @property
    def total_seconds(self):
        return self.total_ns / 1e9

    @property
    def running_seconds(self):
        """The age of the step in flight, or 0."""
        return (now_ns() - self.began_ns) / 1e9 if self.running else 0.0

    cdef void start(self, int64_t clock) noexcept nogil:
        self.running, self.began_ns, self.began_clock = True, now_ns(), clock

    def cancel(self):
        self.running = False

    cdef bint look(self, int64_t clock, bint holds_chunks, Timing* timing) noexcept nogil:
        """Call this whenever a step may have been applied, or given up. True if it timed one."""
        if not self.running:
            return False
        # Asynchronous ranks overlap, so the time of one's step may start where another's ends.
        self.running = holds_chunks
        if clock <= self.began_clock:
            return False
        cdef int64_t now = now_ns()
        timing[0] = Timing(clock - self.began_clock, now - self.began_ns, 0)
        while timing.bucket < BOUNDS and timing.took_ns > bounds_ns[timing.bucket]:
            timing.bucket += 1
        self.began_ns, self.began_clock = now, clock
        self.add(timing)
        return True

    cdef void add(self, const Timing* timing) noexcept nogil:
        self.buckets[timing.bucket] += timing.steps
        self.total_ns += timing.steps * timing.took_ns
