from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef extern from "kernels/settings.hpp" namespace "stepwire" nogil:
    cdef enum class InitializerKind:
        kConstant, kUniform, kNormal

    cdef struct Initializer:
        InitializerKind kind
        uint64_t seed
        float low, high, scale

    cdef enum class OptimizerKind:
        kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kGroupAdagrad, kGroupAdam

    cdef struct Optimizer:
        OptimizerKind kind
        float initial_accumulator, eps
        double beta1, beta2, l1, l2, l21

    cdef struct Step:
        int64_t clock
        float learning_rate
        uint32_t divisor
        bint adds

cdef extern from "kernels/kernels.hpp" namespace "stepwire" nogil:
    cdef cppclass Kernels:
        const char* name

    const Kernels* supported_kernels(size_t n) noexcept
    const Kernels& kernels() noexcept
    size_t first_not_finite "stepwire::kernels().first_not_finite" (
        const float* values, size_t count
    ) noexcept
