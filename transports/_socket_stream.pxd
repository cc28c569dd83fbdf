from stepwire.transports._stream cimport Stream


cdef class SocketStream(Stream):
    cdef object socket
