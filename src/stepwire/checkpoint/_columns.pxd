cimport csrc.table as native


cdef object blank_part(layout, size_t rows, size_t counters, size_t deletions)
cdef native.Part columns_of(part) except *
