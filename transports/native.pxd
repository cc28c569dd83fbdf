# Declares the library's streams and links to Cython.

from libc.stdint cimport int64_t, uint64_t
from libcpp cimport bool
from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.string cimport string
from posix.uio cimport iovec

from csrc.api cimport Error
from csrc.ring cimport PeerArea
from stepwire.wire.native cimport WireHeader, Frame

cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN
        POLLOUT

cdef extern from "transports/stream/link.hpp" namespace "stepwire" nogil:
    cdef cppclass Stream:
        bint in_memory, can_offer_area, can_pin_area
        shared_ptr[PeerArea] area
        int fd() noexcept
        Py_ssize_t read(const iovec* buffers, int count) noexcept
        Py_ssize_t write(const iovec* buffers, int count) noexcept
        bint offer_area(int fd) noexcept
        void accept_area() noexcept
        void pin_area(char* base, size_t size) noexcept
        uint64_t open_place(uint64_t owner, char* start, size_t size) noexcept
        bint close_places(uint64_t owner) noexcept
        int prepare_sleep(bint writing) noexcept
        void wake(bint signalled) noexcept
        string explain(int cause) noexcept
        bint has_delivered() noexcept
        void close() noexcept

    cdef cppclass StreamListener:
        string url
        bint is_private
        int fd() noexcept

    cdef cppclass Endpoint:
        pass

    Error cannot_listen(const string& url, const Error& cause, const string& if_busy) noexcept

    cdef cppclass Link:
        Stream* stream
        uint64_t channel, moved_bytes
        int failure
        const bool* awaits_sync
        Frame frame
        bint in_frame, is_read_only
        size_t body_read
        bint receive_header() noexcept
        bint receive_body(char* body) noexcept
        bint receive_up_to(char* body, size_t end) noexcept
        bint receive_into(iovec** next, iovec* end) noexcept
        bint is_mid_frame() noexcept
        char* claim(size_t length) noexcept
        void post(const Frame& frame) noexcept
        void post_diverted(const Frame& frame, uint64_t place, uint64_t offset) noexcept
        void post_copy(const Frame& frame, const char* body) noexcept
        void post_borrowed(
            Frame frame, const WireHeader* header, const iovec* buffers, size_t count
        ) noexcept
        void stop_borrowing() noexcept
        size_t unsent_bytes() noexcept
        bint flush() noexcept
        int prepare_sleep() noexcept
        void linger(int64_t deadline) noexcept

ctypedef unique_ptr[Link] OwnedLink
