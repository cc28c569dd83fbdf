from stepwire.client.rpc._call cimport Call


cdef check_not_lent(dict loans, rows)
cpdef note_prefetch(list prefetches, Call call)
cdef check_not_overwritten(list prefetches, Call step)
