"""Fails a program that is already ending, which an exception in an exit hook would not do."""

from libc.stdio cimport fflush
from posix.unistd cimport _exit

cdef extern from "<stdlib.h>" nogil:
    int on_exit(void (*function)(int, void*) noexcept nogil, void* argument)


cdef void replace_success(int status, void* unused) noexcept nogil:
    if not status:
        fflush(NULL)
        _exit(1)


def fail_on_exit():
    """Turns an exit status of 0 into 1, once the interpreter has cleaned up."""
    if on_exit(replace_success, NULL):
        raise MemoryError
