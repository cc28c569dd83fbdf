"""Sync: a rank's steps go out one at a time, and wait for the other ranks.

The module is compiled, because a small step would spend most of its time in the interpreter.
Whatever goes wrong in a wait is left to `Session`.
"""

from libc.stdint cimport int64_t

from stepwire.client.rpc._call cimport Call
from stepwire.client.rpc._loans cimport check_not_overwritten, note_prefetch
from stepwire.client.rpc._route cimport Route
from stepwire.wire._codes cimport Code

import threading
import weakref
from functools import partial
from time import monotonic

from stepwire._waits._locks import is_acquired_by
from stepwire.client.rpc import _unfinished
from stepwire.client.rpc._deadline import Deadline
from stepwire.client.rpc._loans import forget_unsent
from stepwire.client.rpc._unfinished import Leaving
from stepwire.client.sessions._session import STAYS_PENDING, PendingPull, PendingStep, Session
from stepwire.wire import _checks
from stepwire.wire._errors import StepTimeout, StepwireError, error

# A step notes which wait for it was cut short.
cdef enum InterruptedWait:
    NONE
    OWN  # The caller may think that the batch was not sent, and send it again.
    PULL  # A pull was waiting for the step.


cdef inline double after(double seconds) except? -1:
    return <double>monotonic() + seconds


cdef class StepState:
    """The fields of a `_SyncStep`. Only a Python class can derive from `PendingStep`."""

    cdef readonly int64_t step
    cdef SyncCalls session
    cdef Call call  # The call is None once the step is applied.
    cdef InterruptedWait interrupted
    cdef size_t resends  # Repairs have had the step sent again so many times.

    def wait(self, timeout=None):
        cdef SyncCalls session = self.session
        cdef double seconds = session._timeout if timeout is None else session._seconds(timeout)
        session.await_step(self, after(seconds), seconds, OWN, False)
        return self.step


class _SyncStep(StepState, PendingStep):
    __slots__ = ()


class _SyncPull(PendingPull):
    # A pull that is ahead is in its session's `ahead` until the next step, which it then follows.
    # Meanwhile its `_base`, if any, fetches the same keys.
    __slots__ = ("_base", "_follows")

    def wait(self, timeout=None):
        cdef SyncCalls session = self._session
        if self._is_cancelled:
            self._check_not_cancelled()
        if self in session.ahead:
            session.driver.check_usable()
            session._raise_if_ended()
            raise RuntimeError(
                f"this prefetch is for the rows after step {session.step}, which this rank has "
                "not sent; submit that step first, or cancel() the prefetch and pull"
            )
        cdef double seconds = session._timeout if timeout is None else session._seconds(timeout)
        cdef double deadline = after(seconds)
        if self._follows is not None:
            session.await_step(self._follows, deadline, seconds, PULL, False)
        cdef Call call = self._call
        session.await_call(call, self, deadline, seconds, False)
        if self._is_cancelled:  # Another thread's cancel() ends the wait.
            self._check_not_cancelled()
        return call.rows

    def cancel(self):
        cdef SyncCalls session = self._session
        if self in session.ahead:
            session.ahead.remove(self)
        if self._base is not None:
            self._base.cancel()
        PendingPull.cancel(self)

    def _is_received(self):
        # Until the step before it is acknowledged, a repair may have both sent again.
        return self._call.done and not is_in_flight(self._follows)


class _BasePull(_SyncPull):
    __slots__ = ()

    def wait(self, timeout=None):
        """A step's timeout can hand this pull to the caller, but its rows are before that step."""
        _SyncPull.wait(self, timeout)


cdef inline bint is_in_flight(StepState step) noexcept:
    return step is not None and step.call is not None


cdef object new = object.__new__, SyncStep = _SyncStep, SyncPull = _SyncPull, ZERO = 0


cdef class SyncCalls:
    # `Session` sets these fields.
    cdef public Route _route
    cdef public object _prefetches, _turn, _end
    cdef public dict _default_rates
    cdef public double _timeout
    cdef public bint _by_name

    cdef readonly int64_t step
    cdef StepState last
    cdef object driver, driver_wait, resending
    cdef dict loans
    cdef list all_prefetches, ahead
    cdef bint is_all_shared
    cdef object ticket

    # A pull that met the next step on some shards would show two steps. So a step waits for the
    # pulls of other threads, and meanwhile holds `gate` against new ones.
    cdef size_t pulling
    cdef bint is_gate_shut
    cdef object gate, pulls_ended  # The last pull releases the latter lock, if there is one.

    def __init__(self, joining):
        Session.__init__(self, joining)
        self.step = self._membership.first_step
        self.driver = self._cluster.driver
        self.driver_wait = self.driver.wait
        self.resending, self.gate = threading.Lock(), threading.Lock()
        self.loans, self.ticket = self._cluster.loans, self._route.ticket
        self.all_prefetches, self.ahead = self._cluster.prefetches, []
        self.is_all_shared = self._cluster.buffers.sharing_shards == len(self._cluster.urls)
        weakref.finalize(self, self.loans.pop, self.ticket, None)
        weakref.finalize(self, forget_unsent, self.all_prefetches, self.ticket)
        finish = partial(_finish_step, weakref.ref(self))
        _unfinished.add(self._cluster, finish)
        weakref.finalize(self, _unfinished.discard, finish)

    def pull(self, keys, out=None):
        cdef double deadline = after(self._timeout)
        cdef Call call = self.begin_pull(keys, out, False, False, deadline)
        cdef StepState last = self.last
        self.pulling += 1
        try:
            if is_in_flight(last):
                resends = last.resends
                self.start_step(last)
                self.driver.start(call)
                self.await_step(last, deadline, self._timeout, PULL, False)
                if last.resends != resends:
                    self.driver.cancel(call)
                    call = call.again()
            self.await_call(call, None, deadline, self._timeout, False)
        except BaseException:
            self.driver.cancel(call)
            raise
        finally:
            self.pulling -= 1
            if not self.pulling and self.pulls_ended is not None:
                ended, self.pulls_ended = self.pulls_ended, None
                ended.release()
        if self._end is not None:  # After another thread's close, the other ranks go on.
            raise self._ended()
        return call.rows

    def prefetch(self, keys, out=None, *, ahead=0):
        cdef double deadline = after(self._timeout)
        cdef bint is_ahead = ahead is not ZERO and _checks.integer("ahead", ahead, 0, 1)
        # Over shared memory, sending rows costs no more than comparing them with a base.
        cdef bint has_base = is_ahead and not self.is_all_shared
        if self._prefetches:
            self._drop_received()
        cdef Call call = self.begin_pull(keys, out, True, has_base, deadline)
        pending = self.new_pull(call, SyncPull)
        if not is_ahead:
            self.send_prefetch(pending, deadline)
            return pending
        self.driver.check_usable()
        self.ahead.append(pending)
        note_prefetch(self.all_prefetches, call)
        if has_base:
            pending._base = self.new_pull(call.base_at(self.step), _BasePull)
            try:
                self.send_prefetch(pending._base, deadline)
            except BaseException as failure:
                pending.cancel()
                if getattr(failure, "pending", None) is pending._base:
                    # No wait() could go on with it before the step, so the caller starts again.
                    failure.pending = None
                    failure.message = failure.message.removesuffix(STAYS_PENDING)
                    failure.message += ". The prefetch has been given up, and can be made again"
                raise
        return pending

    cdef object new_pull(self, Call call, kind):
        pending = new(kind)
        pending._session, pending._follows, pending._call = self, self.last, call
        pending._base, pending._is_cancelled = None, False
        return pending

    cdef send_prefetch(self, pending, double deadline):
        cdef Call call = pending._call
        self._prefetches.append(pending)
        note_prefetch(self.all_prefetches, call)
        self.start_step(self.last)
        if not is_in_flight(pending._follows):
            self.await_call(call, pending, deadline, self._timeout, True)
        # A refusal is left for wait(), since it only counts if the step before is acknowledged.
        elif not self._cluster.wait(call, deadline, True):
            self._raise_if_overdue(call, pending, Deadline(deadline, self._timeout), True)

    def commit(self, keys, grads, lr=None):
        return self.send_step(keys, grads, lr, False).step

    def submit(self, keys, grads, lr=None):
        return self.send_step(keys, grads, lr, True)

    def _receive_all(self, double deadline):
        if self.last is not None:
            self.await_step(self.last, deadline, self._timeout, OWN, False)
        # If a prefetch had to be sent again after the next step, it would see that step too.
        Session._receive_all(self, deadline)

    def _close(self, timeout):
        Session._close(self, timeout)
        forget_unsent(self.all_prefetches, self.ticket)

    def _acknowledged(self):
        if self.last is None:
            return 0
        return self.step if self.last.call is None else self.last.step

    def _cancel_steps(self):
        if is_in_flight(self.last):
            self.driver.cancel(self.last.call)
        self.loans.pop(self.ticket, None)
        forget_unsent(self.all_prefetches, self.ticket)

    cdef Call begin_pull(self, keys, out, bint own_keys, bint has_base, double deadline):
        """The pull follows `last`. The caller must list it before another thread can run."""
        cdef size_t shard
        if self._end is not None:
            raise self._ended()
        cdef Call call = self._route.pull(keys, out, self._by_name, 0, own_keys, False, has_base)
        if self.is_gate_shut:
            self.acquire(self.gate, deadline, "another thread's step")
            self.gate.release()
        for shard in range(call.count):
            call.requests[shard].header.step = self.step
        return call

    cdef start_step(self, StepState step):
        """A pull must not overtake the step that it follows."""
        if is_in_flight(step) and not step.call.started:
            self.driver.start(step.call)

    cdef acquire(self, lock, double deadline, str holder):
        if not is_acquired_by(lock, deadline):
            raise error(
                Code.TIMEOUT,
                f"{self._title}: {holder} held this call up for {self._timeout:g} s; that "
                "thread's error says what it waited for",
            )

    cdef StepState send_step(self, keys, grads, lr, bint until_sent):
        cdef StepState pending
        cdef dict rates = self._default_rates if lr is None else self._rates(lr)
        if self.driver.closed:
            self.driver.check_usable()
        cdef double deadline = after(self._timeout)
        if not (self._turn.acquire(False) or is_acquired_by(self._turn, deadline)):
            raise self._turn_was_kept(None)
        try:
            if self._end is not None:
                raise self._ended()
            if self.last is not None and self.last.interrupted != NONE:
                raise self._still_pending(self.last)
            pending = SyncStep()
            pending.call = self._route.submit(keys, grads, self._by_name, self.step, rates)
            pending.session, pending.interrupted, pending.step = self, OWN, self.step
            self.clear_the_way(pending.call, deadline)
            # In compiled code, neither Ctrl-C nor another thread comes between the next lines.
            self.step += 1
            self.last = pending
            self.loans[self.ticket] = pending.call
            last_pull = self.follow_with_pulls(pending) if self.ahead else None
            self.await_step(pending, deadline, self._timeout, OWN, until_sent)
            if until_sent and last_pull is not None:
                self._cluster.wait(last_pull, deadline, True)  # Its own wait() tells of trouble.
        finally:
            self._turn.release()
        return pending

    cdef Call follow_with_pulls(self, StepState step):
        """Sends the pulls that were ahead behind this step. Returns the last one's call."""
        cdef Call call
        cdef size_t shard
        pulls, self.ahead = self.ahead, []
        for pending in pulls:
            call, pending._follows = pending._call, step
            for shard in range(call.count):
                call.requests[shard].header.step = self.step
            if pending._base is not None:
                call.build_on(pending._base._call)
            self._prefetches.append(pending)
        self.start_step(step)
        for pending in pulls:
            self.driver.start(call := pending._call)
        return call

    cdef clear_the_way(self, Call step, double deadline):
        while self._prefetches and self._prefetches[0]._is_received():
            self._prefetches.popleft()
        try:
            if is_in_flight(self.last):
                self.await_step(self.last, deadline, self._timeout, OWN, False)
            if self.all_prefetches:
                check_not_overwritten(self.all_prefetches, step)
            if self._prefetches or self.pulling:
                self.await_pulls(deadline)
        except StepwireError as failure:
            failure.message += f". The batch for step {self.step} has not been sent"
            raise
        if self._end is not None:  # Another thread gave up meanwhile.
            raise self._ended()

    cdef await_pulls(self, double deadline):
        self.acquire(self.gate, deadline, "another thread's pull")
        self.is_gate_shut = True
        try:
            Session._receive_all(self, deadline)
            if self.pulling:
                self.pulls_ended = ended = threading.Lock()
                ended.acquire()
                self.acquire(ended, deadline, "another thread's pull")
        finally:
            self.is_gate_shut, self.pulls_ended = False, None
            self.gate.release()

    cdef await_step(
        self, StepState pending, double deadline, double timeout, InterruptedWait wait,
        bint until_sent,
    ):
        cdef Call call = pending.call
        try:
            while call is not None:
                self.await_call(call, pending, deadline, timeout, until_sent)
                if call.done and call.is_acknowledged():
                    pending.call = None
                    if pending is self.last:
                        self.loans.pop(self.ticket, None)
                elif call.has_met_a_repair():
                    self.send_again(pending, call, Deadline(deadline, timeout))
                elif until_sent:
                    break
                elif call.unanswered():  # Only the session's end cancels a step's call.
                    raise self._ended()
                call = pending.call
        except BaseException:
            if pending.interrupted != OWN:
                pending.interrupted = wait
            raise
        if wait == OWN or pending.interrupted == wait:
            pending.interrupted = NONE

    cdef send_again(self, StepState pending, Call call, deadline):
        """Waits for the repair that a step has met, and sends it and its prefetches once more."""
        if not is_acquired_by(self.resending, deadline.at):
            late = f"{self._title}: another thread is still sending step {pending.step} again"
            raise self._stays_pending(error(Code.TIMEOUT, late), pending)
        try:
            if self._end is not None:
                raise self._ended()
            if pending.call is not call:
                return
            try:
                self._membership.await_repair(deadline, pending.step)
            except StepTimeout as timeout:
                raise self._stays_pending(timeout, pending) from None
            except StepwireError as refusal:
                if self.driver.closed:
                    raise
                raise self._refused(refusal, True, deadline.at) from None
            self.driver.start(call := call.again())
            pending.resends += 1
            for prefetch in self._prefetches.copy():
                if prefetch._follows is pending and not prefetch._is_cancelled:
                    self.driver.cancel(prefetch._call)
                    prefetch._call = prefetch._call.again()
                    note_prefetch(self.all_prefetches, prefetch._call)
                    self.driver.start(prefetch._call)
            pending.call = call
        finally:
            self.resending.release()

    cdef await_call(self, Call call, pending, double deadline, double timeout, bint until_sent):
        troubled = not call.done and self.driver_wait(call, deadline, until_sent, True)
        if troubled or call.refused_by >= 0 or self._end is not None:
            self._await(call, pending, deadline, timeout, until_sent)


def _finish_step(reference, leaving):
    """Waits for a pending submit. After a wait that was cut short, the program knows of it."""
    cdef SyncCalls session = reference()
    if session is None or session._end is not None or not is_in_flight(session.last):
        return
    if session.last.interrupted == NONE and leaving is not Leaving.BEFORE_OTHER_THREADS:
        session.last.wait(leaving.patience(session._timeout))


class SyncSession(SyncCalls, Session):
    pass
