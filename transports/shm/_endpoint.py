"""Makes the shared memory of a connection, and hands it to the library."""

import os

import posix_ipc

from stepwire.transports._links import BuiltInEndpoint, Link
from stepwire.wire._codes import Code
from stepwire.wire._errors import error


class ShmEndpoint(BuiltInEndpoint):
    def dial(self, seconds: float, segment: int = -1) -> Link:
        """The library reserves the object's pages once it has found the server."""
        try:
            memory = posix_ipc.SharedMemory(None, posix_ipc.O_CREX, mode=0o600)
        except (OSError, posix_ipc.Error) as cause:
            raise error(
                Code.SHM_FULL,
                f"cannot create a segment in /dev/shm ({cause}); mount one that all may write "
                "(docker run --shm-size), raise `ulimit -n`, or use tcp://",
            ) from None
        try:
            memory.unlink()  # With no name, no crash can leak it.
            return super().dial(seconds, memory.fd)
        finally:
            os.close(memory.fd)
