from libc.stdint cimport int32_t, int64_t, uint32_t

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
    const Magnitude kInfinite

    cdef cppclass Kernels:
        const char* name

    const Kernels* supported_kernels(size_t n) noexcept
    const Kernels& kernels() noexcept
    size_t first_not_finite "stepwire::kernels().first_not_finite" (
        const float* values, size_t count
    ) noexcept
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
