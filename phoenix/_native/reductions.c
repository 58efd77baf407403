#include "reductions.h"

#include <math.h>

#undef bool /* here it is the name of a dtype */

/* Each entry is the name of a NumPy ufunc, a dtype, the C type of its items, the result for the
 * items `a` and `b`, and when that result is sure to be NumPy's. */

/* Integers wrap round in the same way whatever their sign, so most work is done without one. */
#define INTEGERS(X, dtype, type, bits) \
    X(add, dtype, bits, a + b, true) \
    X(multiply, dtype, bits, 1u * a * b, true) \
    X(minimum, dtype, type, a < b ? a : b, true) \
    X(maximum, dtype, type, a > b ? a : b, true) \
    X(logical_and, dtype, bits, a && b, true) \
    X(logical_or, dtype, bits, a || b, true) \
    X(logical_xor, dtype, bits, !a != !b, true) \
    X(bitwise_and, dtype, bits, a & b, true) \
    X(bitwise_or, dtype, bits, a | b, true) \
    X(bitwise_xor, dtype, bits, a ^ b, true)

/* Which of two NaNs or of two zeros NumPy picks depends on its version and on the processor. */
#define HAS_A_NUMBER (!isnan(a) | !isnan(b))
#define IS_ORDERED ((a < b) | (a > b) | ((a == b) & (copysign(1, a) == copysign(1, b))))
#define REALS(X, dtype, type) \
    X(add, dtype, type, a + b, HAS_A_NUMBER) \
    X(multiply, dtype, type, a * b, HAS_A_NUMBER) \
    X(minimum, dtype, type, a < b ? a : b, IS_ORDERED) \
    X(maximum, dtype, type, a > b ? a : b, IS_ORDERED)

#define REDUCTIONS(X) \
    INTEGERS(X, int8, int8_t, uint8_t) INTEGERS(X, uint8, uint8_t, uint8_t) \
    INTEGERS(X, int16, int16_t, uint16_t) INTEGERS(X, uint16, uint16_t, uint16_t) \
    INTEGERS(X, int32, int32_t, uint32_t) INTEGERS(X, uint32, uint32_t, uint32_t) \
    INTEGERS(X, int64, int64_t, uint64_t) INTEGERS(X, uint64, uint64_t, uint64_t) \
    REALS(X, float32, float) REALS(X, float64, double) \
    X(add, complex64, float, a + b, HAS_A_NUMBER) \
    X(add, complex128, double, a + b, HAS_A_NUMBER) \
    X(logical_and, bool, uint8_t, a && b, true) X(logical_or, bool, uint8_t, a || b, true) \
    X(logical_xor, bool, uint8_t, !a != !b, true)

/* Where the loader can choose, it takes a version with wider vectors if the processor has them. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

#define DEFINE(ufunc, dtype, type, expression, is_sure) \
    WIDEST_VECTORS static _Bool ufunc##_##dtype(const char *left, const char *right, \
                                                char *restrict result, size_t size) \
    { \
        type doubt = 0; /* the compiler vectorises a flag only if it has the items' type */ \
        for (size_t at = 0; at + sizeof(type) <= size; at += sizeof(type)) { \
            type a, b; \
            memcpy(&a, left + at, sizeof a); \
            memcpy(&b, right + at, sizeof b); \
            type combined = expression; \
            memcpy(result + at, &combined, sizeof combined); \
            doubt = is_sure ? doubt : 1; \
        } \
        return !doubt; \
    }
REDUCTIONS(DEFINE)

static const struct {
    const char *name;
    reduction function;
} table[] = {
#define LIST(ufunc, dtype, ...) {#ufunc " " #dtype, ufunc##_##dtype},
    REDUCTIONS(LIST)
};

reduction reduction_at(Py_ssize_t number)
{
    return (size_t)number < Py_ARRAY_LENGTH(table) ? table[number].function : NULL;
}

PyObject *find_reduction(PyObject *module, PyObject *name)
{
    const char *wanted = PyUnicode_AsUTF8(name);
    if (!wanted)
        return NULL;
    for (size_t number = 0; number < Py_ARRAY_LENGTH(table); number++)
        if (!strcmp(table[number].name, wanted))
            return PyLong_FromSize_t(number);
    Py_RETURN_NONE;
}
