"""Takes locks in slices. In compiled code, Ctrl-C cannot come between a lock and its block."""

import math
import threading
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


cdef class Condition:
    """Ctrl-C can leave a `threading.Condition` locked after its block, or unlocked within it."""

    cdef object lock
    cdef list waiters

    def __init__(self):
        self.lock, self.waiters = threading.RLock(), []

    def __enter__(self):
        is_acquired_by(self.lock, math.inf)

    def __exit__(self, *_):
        self.lock.release()

    def notify_all(self):
        while self.waiters:
            self.waiters.pop().release()

    def wait(self, double seconds):
        waiter = threading.Lock()
        waiter.acquire()
        self.waiters.append(waiter)
        held = self.lock._release_save()
        try:
            waiter.acquire(timeout=seconds)
        finally:
            self.lock._acquire_restore(held)  # No signal interrupts this call.
            if waiter in self.waiters:
                self.waiters.remove(waiter)

    def wait_for(self, is_reached, double seconds):
        cdef double deadline = monotonic() + seconds
        while not is_reached():
            if not (left := next_slice(deadline)):
                return False
            self.wait(left)
        return True
