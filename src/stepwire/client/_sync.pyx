"""Sync: a rank's steps go out one at a time, and wait for the other ranks.

Compiled, because a small step would spend most of its time in the interpreter. Whatever goes wrong
in a wait is left to `Session`.
"""

from libc.stdint cimport int64_t

from csrc.base cimport now_ns
from stepwire.client._call cimport Call

from stepwire.client._session import PULL_SESSION, PendingPull, PendingStep, Session
from stepwire.wire._errors import StepwireError

# Which wait for a step was cut short.
cdef enum Doubt:
    NONE
    OWN  # The caller may think that the batch was not sent, and send it again.
    PULL


cdef inline double after(double seconds) noexcept:
    """As a time.monotonic()."""
    return now_ns() / 1e9 + seconds


class _SyncStep(PendingStep):
    __slots__ = ("_call", "_doubt", "_session")  # `_call` is None once the step is applied.

    def wait(self, timeout=None):
        cdef SyncCalls session = self._session
        cdef double seconds = session._timeout if timeout is None else session._seconds(timeout)
        session.await_step(self, after(seconds), seconds, OWN, False)
        return self.step


class _SyncPull(PendingPull):
    __slots__ = ("_follows",)

    def wait(self, timeout=None):
        cdef SyncCalls session = self._session
        cdef double seconds = session._timeout if timeout is None else session._seconds(timeout)
        cdef double deadline = after(seconds)
        cdef Call call = self._call
        if self._follows is not None:
            session.await_step(self._follows, deadline, seconds, PULL, False)
        session.await_call(call, self, deadline, seconds, False)
        return call.rows


cdef object new = object.__new__, SyncStep = _SyncStep, SyncPull = _SyncPull


cdef class SyncCalls:
    # `Session` sets these.
    cdef public object _route, _prefetches, _turn, _end, _default_lr
    cdef public double _timeout

    cdef readonly int64_t step
    cdef object last, driver, wait

    def __init__(self, joining):
        Session.__init__(self, joining)
        self.step = self._seat.first_step
        self.driver = self._cluster.driver
        self.wait = self.driver.wait

    def pull(self, keys, out=None):
        cdef double deadline = after(self._timeout)
        last = self.last
        cdef Call call = self.begin_pull(keys, out, False)
        try:
            if last is not None and last._call is not None:
                self.driver.start(call)
                self.await_step(last, deadline, self._timeout, PULL, False)
            self.await_call(call, None, deadline, self._timeout, False)
        except BaseException:
            self.driver.cancel(call)
            raise
        return call.rows

    def prefetch(self, keys, out=None):
        cdef double deadline = after(self._timeout)
        pending = new(SyncPull)
        pending._session, pending._follows = self, self.last
        cdef Call call = self.begin_pull(keys, out, True)
        pending._call = call
        if self._prefetches:
            self._drop_received()
        self._prefetches.append(pending)
        self.await_call(call, pending, deadline, self._timeout, True)
        return pending

    def commit(self, keys, grads, lr=None):
        return self.send_step(keys, grads, lr, False).step

    def submit(self, keys, grads, lr=None):
        return self.send_step(keys, grads, lr, True)

    def _receive_all(self, double deadline):
        if self.last is not None:
            self.await_step(self.last, deadline, self._timeout, OWN, False)
        # If a prefetch had to be sent again after the next step, it would see that step too.
        Session._receive_all(self, deadline)

    def _cancel_steps(self):
        call = None if self.last is None else self.last._call
        if call is not None:
            self.driver.cancel(call)

    cdef Call begin_pull(self, keys, out, bint own_keys):
        cdef int64_t step = self.step  # That of `last`, even if another thread now submits.
        if self._end is not None:
            raise self._ended()
        cdef Call before = None if self.last is None else self.last._call
        if before is not None and not before.started:  # It must not be overtaken.
            self.driver.start(before)
        return self._route.pull(keys, out, PULL_SESSION, step, own_keys)

    cdef object send_step(self, keys, grads, lr, bint until_sent):
        rate = self._default_lr if lr is None else self._rate(lr)
        if self.driver.closed:
            self.driver.check_usable()
        cdef double deadline = after(self._timeout)
        self._turn.acquire()
        try:
            if self._end is not None:
                raise self._ended()
            if self.last is not None and self.last._doubt != NONE:
                raise self._still_pending(self.last)
            pending = new(SyncStep)
            pending._call = self._route.submit(keys, grads, self.step, rate)
            pending._session, pending._doubt, pending.step = self, OWN, self.step
            self.clear_the_way(deadline)
            # Compiled code, so neither Ctrl-C nor another thread comes between these two.
            self.step += 1
            self.last = pending
            self.await_step(pending, deadline, self._timeout, OWN, until_sent)
        finally:
            self._turn.release()
        return pending

    cdef clear_the_way(self, double deadline):
        while self._prefetches and (<Call>self._prefetches[0]._call).done:
            self._prefetches.popleft()
        if self._prefetches or (self.last is not None and self.last._call is not None):
            try:
                self._receive_all(deadline)
            except StepwireError as failure:
                failure.message += f". The batch for step {self.step} has not been sent"
                raise
        elif self._end is not None:  # Another thread gave up meanwhile.
            raise self._ended()

    cdef await_step(self, pending, double deadline, double timeout, Doubt doubt, bint until_sent):
        cdef Call call = pending._call
        if call is not None:
            try:
                self.await_call(call, pending, deadline, timeout, until_sent)
            except BaseException:
                if pending._doubt != OWN:
                    pending._doubt = doubt
                raise
            if call.done:
                pending._call = None
        if doubt == OWN or pending._doubt == doubt:
            pending._doubt = NONE

    cdef await_call(self, Call call, pending, double deadline, double timeout, bint until_sent):
        troubled = not call.done and self.wait(call, deadline, until_sent)
        if troubled or call.refused_by >= 0 or self._end is not None:
            self._await(call, pending, deadline, timeout, until_sent)


class SyncSession(SyncCalls, Session):
    pass
