"""What the client uses of `threading`, for threads that run only when the world says so."""

import contextlib
import math
from types import SimpleNamespace

import greenlet

local = SimpleNamespace  # One thread of a process trains.


def current_thread():
    return greenlet.getcurrent().thread


class Thread:
    """It belongs to the process of the thread that made it, and never runs once that is dead."""

    def __init__(self, target, name=None, daemon=True, process=None):
        self.process = process or current_thread().process
        self._target, self._ended, self._wakes = target, Event(), 0

    def start(self):
        self._greenlet = greenlet.greenlet(self._run, self.process.scheduler)
        self._greenlet.thread = self
        self.process.threads.append(self)
        self.wake()

    def _run(self):
        self._target()
        self._ended.set()

    def join(self, timeout=None):
        self._ended.wait(timeout)

    def block(self, seconds):
        """Returns after wake(), or once the time has passed."""
        if not self.process.alive:
            raise greenlet.GreenletExit
        if seconds < math.inf:
            # The extra keeps rounding from leaving the clock just short of a deadline.
            self.wake(max(seconds, 0) / self.process.world.seconds_per_tick + 1e-6)
        self.process.scheduler.switch()

    def wake(self, ticks=0):
        def resume(wakes=self._wakes):
            if self.process.alive and wakes == self._wakes:
                self._wakes += 1
                self._greenlet.switch()

        self.process.world.after(ticks, resume)

    def unwind(self):
        """Frees what a dead process's thread holds."""
        with contextlib.suppress(Exception):
            self._greenlet.throw()


class Waiters:
    def __init__(self):
        self._threads = []

    def wait(self, timeout):
        self._threads.append(thread := current_thread())
        thread.block(math.inf if timeout is None else timeout)
        if thread in self._threads:
            self._threads.remove(thread)

    def wait_for(self, is_ready, timeout):
        seconds = current_thread().process.world.seconds
        end = math.inf if timeout is None else seconds() + timeout
        while not is_ready() and seconds() < end:
            self.wait(end - seconds())
        return is_ready()

    def wake_all(self):
        while self._threads:
            self._threads.pop(0).wake()


class Event:
    def __init__(self):
        self._is_set, self._waiters = False, Waiters()

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        self._waiters.wake_all()

    def wait(self, timeout=None):
        return self._waiters.wait_for(self.is_set, timeout)


class Lock:
    def __init__(self):
        self._owner, self._depth, self._waiters = None, 0, Waiters()

    def _is_free(self):
        return self._owner is None

    def acquire(self, blocking=True, timeout=None):
        if not (self._is_free() or (blocking and self._waiters.wait_for(self._is_free, timeout))):
            return False
        self._owner, self._depth = greenlet.getcurrent(), self._depth + 1
        return True

    def release(self):
        self._depth -= 1
        if not self._depth:
            self._owner = None
            self._waiters.wake_all()

    __enter__ = acquire

    def __exit__(self, *_):
        self.release()


class RLock(Lock):
    def _is_free(self):
        return self._owner in (None, greenlet.getcurrent())

    def _release_save(self):
        depth, self._depth = self._depth, 1
        self.release()
        return depth

    def _acquire_restore(self, depth):
        self.acquire()
        self._depth = depth
