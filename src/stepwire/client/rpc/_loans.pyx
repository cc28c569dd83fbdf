"""Keeps rows out of the arrays that a pending step has borrowed, and may have to send again."""

cimport numpy as cnp
from libc.stdint cimport uintptr_t
from libcpp.algorithm cimport sort

from csrc.base cimport Array
from stepwire.client.rpc._call cimport Call

cnp.import_array()

ctypedef struct Extent:
    uintptr_t start, end


cdef check_not_lent(dict loans, rows):
    """`loans` has the calls of a client's pending steps, and `rows` is a pull's."""
    for step in loans.values():
        if overlaps(rows, step):
            raise ValueError(
                "out overlaps the keys or gradients of a pending step, which may have to be sent "
                "again; use another array, or wait() for that step first"
            )


cpdef note_prefetch(list prefetches, Call call):
    drop_done(prefetches)
    prefetches.append(call)


def forget_unsent(list prefetches, ticket):
    """Drops the pulls that wait for the next step of a seat which will take none."""
    cdef Call call
    prefetches[:] = [
        call for call in prefetches if call.started or call.requests.frame.tag != ticket
    ]


cdef check_not_overwritten(list prefetches, Call step):
    """`prefetches` has the calls of all of a client's sessions."""
    drop_done(prefetches)
    for call in prefetches:
        if overlaps((<Call>call).rows, step):
            raise ValueError(
                "the batch overlaps the out of a prefetch, whose rows would overwrite it; use "
                "another array, or wait() for that prefetch first"
            )


cdef drop_done(list calls):
    calls[:] = [call for call in calls if not (<Call>call).done]


cdef bint overlaps(rows, Call step) except -1:
    """Whether a pull's rows, an array or a dict of them, share a byte with a step's arrays."""
    cdef Array[Extent] extents
    cdef size_t pulled = count_arrays(rows)
    # A step has keys for each table's gradients.
    if not extents.reserve(pulled + 2 * count_arrays(step.rows) + 1):
        raise MemoryError
    cdef Extent* written = extents.data()
    cdef Extent* written_end = add_all(written, rows)
    cdef Extent* lent = written_end
    cdef Extent* lent_end = add_all(lent, step.rows)
    for keys in step.all_borrowed():
        lent_end = add(lent_end, keys)

    sort(written, written_end, starts_before)
    sort(lent, lent_end, starts_before)
    while written != written_end and lent != lent_end:
        if written.end <= lent.start:
            written += 1
        elif lent.end <= written.start:
            lent += 1
        else:
            return True
    return False


cdef inline size_t count_arrays(floats) noexcept:
    return len(<dict>floats) if type(floats) is dict else 1


cdef Extent* add_all(Extent* end, floats) except NULL:
    if type(floats) is not dict:
        return add(end, floats)
    for array in (<dict>floats).values():
        end = add(end, array)
    return end


cdef inline Extent* add(Extent* extent, cnp.ndarray array) noexcept:
    extent.start = <uintptr_t>cnp.PyArray_DATA(array)
    extent.end = extent.start + cnp.PyArray_NBYTES(array)
    return extent + (extent.end > extent.start)


cdef inline bint starts_before(const Extent& one, const Extent& other) noexcept:
    return one.start < other.start
