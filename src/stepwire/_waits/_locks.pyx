"""Takes locks in slices. In compiled code, Ctrl-C cannot come between a lock and its block."""

import math
from time import monotonic

from stepwire._waits import next_slice


def is_acquired_by(lock, double deadline):
    """Only compiled code may call this. Python could be interrupted before its `try`."""
    if not lock.acquire(False):
        while not lock.acquire(timeout=next_slice(deadline)):
            if monotonic() >= deadline:
                return False
    return True


cdef class Holding:
    """Holds the lock for a `with` block. At the deadline it raises what `late` returns."""

    cdef object lock, late
    cdef double deadline

    def __init__(self, lock, double deadline=math.inf, late=None):
        self.lock, self.deadline, self.late = lock, deadline, late

    def __enter__(self):
        if not is_acquired_by(self.lock, self.deadline):
            raise self.late()

    def __exit__(self, *_):
        self.lock.release()
