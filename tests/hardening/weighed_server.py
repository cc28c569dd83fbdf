"""`stepwire serve`, which on SIGUSR1 prints how many bytes it has allocated and not freed.

Run it with PYTHONMALLOC=malloc, so that Python's objects count.
"""

import ctypes
import gc
import signal

from stepwire import cli

FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in FIELDS.split()]


def main():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo

    def weigh(*_):
        gc.collect()
        info = mallinfo()
        print(info.uordblks + info.hblkhd, flush=True)

    signal.signal(signal.SIGUSR1, weigh)
    cli.main()


if __name__ == "__main__":
    main()
