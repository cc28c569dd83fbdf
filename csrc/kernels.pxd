from libc.stdint cimport int32_t, int64_t, uint32_t
from libcpp cimport bool

cdef extern from "kernels/settings.hpp" namespace "stepwire" nogil:
    cdef enum class InitializerKind:
        kConstant, kUniform, kNormal

    cdef enum class OptimizerKind:
        kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kGroupAdagrad, kGroupAdam

    cdef struct Optimizer:
        OptimizerKind kind

    cdef struct Initializer:
        pass

    cdef struct Step:
        int64_t clock
        float learning_rate
        uint32_t divisor
        bint adds, unchecked, undoable

cdef extern from "kernels/kernels.hpp" namespace "stepwire" nogil:
    ctypedef int32_t Magnitude
    const Magnitude kInfinite, kInfiniteIfNarrowed

    cdef cppclass Kernels:
        const char* name

    const Kernels* supported_kernels(size_t n) noexcept
    const Kernels& kernels() noexcept
    Magnitude peak_of "stepwire::kernels().peak" (const float* values, size_t count) noexcept

    cdef struct Bags:
        const uint32_t* places
        const int64_t* offsets
        const float* weights
        size_t count, dim, stride
        bint is_mean

    void pool "stepwire::kernels().pool" (const Bags* bags, const float* rows, float* out) noexcept
    void unpool "stepwire::kernels().unpool" (
        const Bags* bags, const float* gradient, float* sums
    ) noexcept

    cdef struct Spread:
        const char* packed
        const uint32_t* places
        size_t count
        uint32_t dim
        bint is_narrow
        float* out

    Magnitude narrow "stepwire::kernels().narrow" (
        const char* values, size_t count, char* out
    ) noexcept
    void spread "stepwire::kernels().spread" (const Spread* spread) noexcept
    Magnitude sum_by_place "stepwire::kernels().sum_by_place" (
        const float* terms, const uint32_t* places, const bool* is_repeat, size_t count,
        uint32_t dim, float* sums,
    ) noexcept
