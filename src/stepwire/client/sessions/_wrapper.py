"""The calls that a session on dense parameters or on many tables leaves to its `Session`."""

from types import TracebackType
from typing import Self

from stepwire.client.sessions._session import Session


class SessionWrapper:
    """A subclass adds the pulls and the steps, in the form that its callers have their arrays."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def step(self) -> int:
        """The next step that this rank will submit."""
        return self._session.step

    @property
    def partial_steps(self) -> range:
        """As `Session.partial_steps`."""
        return self._session.partial_steps

    def flush(self) -> None:
        """Returns once every step that this rank has submitted is applied on every shard."""
        self._session.flush()

    def finish_thread(self) -> None:
        """Says that this thread has no more batches, so that `HalfAsync` does not wait for it."""
        self._session.finish_thread()

    def close(self) -> None:
        """Waits for the pending steps. From then on the other ranks go on without this one."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        cause: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._session.__exit__(kind, cause, traceback)
