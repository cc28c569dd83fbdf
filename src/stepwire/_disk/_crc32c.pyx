"""The checksum of the log, and of TensorFlow's checkpoints."""

cimport csrc.log as native
from libc.stdint cimport uint32_t


def crc32c(uint32_t so_far, bytes data not None, bint portable=False):
    """Extends the checksum `so_far`, which is 0 at the start, by these bytes."""
    if portable:
        return native.crc32c_portable(so_far, data, len(data))
    return native.crc32c(so_far, data, len(data))
