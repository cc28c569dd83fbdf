"""The exceptions that error codes become."""

from collections.abc import Sequence
from typing import Any

from stepwire.wire._codes import Code


class StepwireError(Exception):
    """Any failure of the library.

    `code` is a stable string (see docs/reference/troubleshooting.md). `pending` is the step or
    pull that is still in flight, if there is one: `error.pending.wait()` waits for it again.
    """

    __module__ = "stepwire"  # Tracebacks and pickles name it as users import it.
    code: str
    message: str
    pending: Any = None

    def __init__(self, code: str, message: str) -> None:
        super().__init__()
        self.args = (code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.code!r}, {self.message!r})"  # The message can grow.

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors cross process pools; what is in flight cannot follow them.
        state = {name: value for name, value in vars(self).items() if name != "pending"}
        return type(self), self.args, state


class StepTimeout(StepwireError, TimeoutError):
    """A wait ran out. `missing` holds the ranks that were awaited, where they are known."""

    __module__ = "stepwire"
    missing: Sequence[int] = ()


class SessionFailed(StepwireError):
    """The session is over for this rank. To go on, open a new one."""

    __module__ = "stepwire"


_CLASSES: dict[int, type[StepwireError]] = {
    Code.TIMEOUT: StepTimeout,
    Code.UNREACHABLE: StepTimeout,
    Code.SESSION_FAILED: SessionFailed,
    Code.SESSION_ENDED: SessionFailed,
    Code.APPLY_FAILED: SessionFailed,
    Code.FENCED: SessionFailed,
}
_NAMES = {int(code): code.name.lower() for code in Code}


def error(status: int, message: str) -> StepwireError:
    """The exception for a status, which may come from a newer server."""
    return _CLASSES.get(status, StepwireError)(_NAMES.get(status, f"code_{status}"), message)


def status_of(failure: StepwireError) -> Code:
    return Code.__members__.get(failure.code.upper(), Code.INTERNAL)
