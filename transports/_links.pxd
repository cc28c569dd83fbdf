from libcpp.memory cimport unique_ptr

cimport stepwire.transports.native as native
from csrc.system cimport Origin


cdef class Link:
    cdef native.OwnedLink owned
    cdef Origin origin
    cdef bint closed
    cdef public bint lingers


cdef class Listener:
    cdef unique_ptr[native.StreamListener] owned
