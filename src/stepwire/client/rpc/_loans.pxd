from stepwire.client.rpc._call cimport Call


cdef check_not_lent(dict loans, rows)
cdef bint overlaps(rows, Call step) except -1
