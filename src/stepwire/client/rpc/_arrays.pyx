"""Checks the arrays that a caller gives for one table, and converts those that need it."""

cimport numpy as cnp
from libc.stdint cimport UINT32_MAX, uint32_t
from libc.string cimport memcpy

from csrc.kernels cimport Magnitude, kInfiniteIfNarrowed, peak_of
from stepwire._memory._recycling cimport new_array
from stepwire.wire._codes cimport Code

import numpy as np

from stepwire.wire._arrays import as_floats, as_keys
from stepwire.wire._errors import error

cnp.import_array()

STILL_OPEN = "; nothing was sent, and the session is still open"

cdef enum:
    DIMENSIONS_MAX = 64
    # Below this many floats, checking them is quicker than handing the GIL over.
    BRIEF_FLOATS = 16384


cdef cnp.ndarray checked_keys(keys):
    if not (is_plain(keys, cnp.NPY_INT64) or is_plain(keys, cnp.NPY_UINT64)):
        keys = as_keys(keys)
    if cnp.PyArray_SIZE(keys) >= UINT32_MAX:
        raise error(Code.LIMIT_EXCEEDED, f"one call takes fewer than {UINT32_MAX:,} keys")
    return keys


cdef cnp.ndarray checked_grads(given, cnp.ndarray keys, uint32_t dim):
    cdef cnp.ndarray grads = given if is_plain(given, cnp.NPY_FLOAT32) else as_floats(given)
    if not has_row_per_key(grads, keys, dim):
        if cnp.PyArray_SIZE(grads) or cnp.PyArray_SIZE(keys):
            raise wrong_shape("grads", grads, keys, dim)
    return grads


cdef Magnitude peak_in(const float* values, size_t count) noexcept:
    if count < BRIEF_FLOATS:
        return peak_of(values, count)
    with nogil:
        peak = peak_of(values, count)
    return peak


cdef object not_finite(cnp.ndarray keys, grads, bint is_narrow, uint32_t rank):
    """The error for a gradient, or for a key's sum in bfloat16, that is not finite. Or None."""
    ids, values = keys.ravel(), grads.reshape(keys.size, -1)
    what = "gradient for key {} has {} in float32"
    is_too_large = ~np.isfinite(values)
    if is_narrow and not is_too_large.any():
        ids, places = np.unique(ids, return_inverse=True)
        terms, values = values, np.zeros((len(ids), values.shape[1]), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(values, places, terms)
        what = "gradients for key {} add up to {}, which bfloat16 cannot hold"
        is_too_large = np.abs(values).view(np.int32) >= kInfiniteIfNarrowed
    if not is_too_large.any():
        return None
    row, column = np.argwhere(is_too_large)[0]
    return error(
        Code.NOT_FINITE,
        f"rank {rank}'s {what.format(ids[row], values[row, column])}{STILL_OPEN}",
    )


cdef cnp.ndarray rows_for(cnp.ndarray keys, out, uint32_t dim):
    """The array that a pull fills, which is `out` unless that is None."""
    if out is None:
        return new_rows(keys, dim)
    if not is_plain(out, cnp.NPY_FLOAT32):
        if not hasattr(out, "__array__"):
            raise TypeError(f"out must be a float32 array, not {type(out).__name__}")
        out = np.asarray(out)
        if not is_plain(out, cnp.NPY_FLOAT32):
            raise ValueError("out must be a C-contiguous float32 array")
    if not cnp.PyArray_ISWRITEABLE(out):
        raise ValueError("out must be writable")
    if not has_row_per_key(out, keys, dim):
        raise wrong_shape("out", out, keys, dim)
    return out


cdef cnp.ndarray new_rows(cnp.ndarray keys, uint32_t dim):
    cdef cnp.npy_intp shape[DIMENSIONS_MAX + 1]
    cdef int axes = cnp.PyArray_NDIM(keys)
    if axes:  # A scalar's dimensions are NULL, which memcpy must not get.
        memcpy(shape, cnp.PyArray_DIMS(keys), axes * sizeof(cnp.npy_intp))
    shape[axes] = dim
    return new_array(axes + 1, shape, cnp.NPY_FLOAT32, cnp.PyArray_SIZE(keys) * dim * sizeof(float))


cdef inline bint is_plain(object array, int kind):
    """Whether `array` is an array of this type whose memory can be used as it is."""
    return (
        cnp.PyArray_CheckExact(array)
        and cnp.PyArray_TYPE(<cnp.ndarray>array) == kind
        and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>array)
    )


cdef bint has_row_per_key(cnp.ndarray rows, cnp.ndarray keys, uint32_t dim) noexcept:
    cdef int axis, axes = cnp.PyArray_NDIM(keys)
    if cnp.PyArray_NDIM(rows) != axes + 1 or cnp.PyArray_DIM(rows, axes) != dim:
        return False
    for axis in range(axes):
        if cnp.PyArray_DIM(rows, axis) != cnp.PyArray_DIM(keys, axis):
            return False
    return True


cdef object wrong_shape(str name, object rows, object keys, uint32_t dim):
    return ValueError(
        f"{name} must have shape {(*keys.shape, dim)}, a row of the table's dim for each key, not "
        f"{rows.shape}"
    )
