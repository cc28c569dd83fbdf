"""The checksum of the log, and of TensorFlow's checkpoints."""

cimport csrc.log as native
from libc.stdint cimport uint32_t


def crc32c(uint32_t so_far, bytes data not None, bint portable=False):
    """Of the bytes that gave `so_far`, followed by these. Start with 0."""
    if portable:
        return native.crc32c_portable(so_far, data, len(data))
    return native.crc32c(so_far, data, len(data))
