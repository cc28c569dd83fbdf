from libcpp.string cimport string

cdef extern from "api/error.hpp" namespace "stepwire" nogil:
    cdef cppclass Error:
        int status
        string message
        int cause

cdef extern from "stepwire/stepwire.h" nogil:
    ctypedef void Logger "stepwire_logger" (void* context, int level, const char* message) noexcept
    void set_logger "stepwire_set_logger" (Logger* logger, void* context) noexcept


cdef inline str decoded(const string& text):
    """The library's messages can quote a peer's bytes, which need not be UTF-8."""
    return text.data()[:text.size()].decode("utf-8", "replace")
