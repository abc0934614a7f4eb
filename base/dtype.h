/* Element types and reductions, shared by the planner, the workers and the clients. */
#pragma once

#include <stdbool.h>

enum { SP_MAX_RANK = 12 };

typedef enum sp_dtype_class { SP_BOOLEAN, SP_INTEGRAL, SP_FLOATING, SP_COMPLEX } sp_dtype_class;

/* constant, PyTorch's name, its number in .pt2 archives, bytes, class */
#define SP_DTYPES(X)                                                                               \
    X(SP_UINT8, "uint8", 1, 1, SP_INTEGRAL)                                                        \
    X(SP_INT8, "int8", 2, 1, SP_INTEGRAL)                                                          \
    X(SP_INT16, "int16", 3, 2, SP_INTEGRAL)                                                        \
    X(SP_INT32, "int32", 4, 4, SP_INTEGRAL)                                                        \
    X(SP_INT64, "int64", 5, 8, SP_INTEGRAL)                                                        \
    X(SP_FLOAT16, "float16", 6, 2, SP_FLOATING)                                                    \
    X(SP_FLOAT32, "float32", 7, 4, SP_FLOATING)                                                    \
    X(SP_FLOAT64, "float64", 8, 8, SP_FLOATING)                                                    \
    X(SP_COMPLEX32, "complex32", 9, 4, SP_COMPLEX)                                                 \
    X(SP_COMPLEX64, "complex64", 10, 8, SP_COMPLEX)                                                \
    X(SP_COMPLEX128, "complex128", 11, 16, SP_COMPLEX)                                             \
    X(SP_BOOL, "bool", 12, 1, SP_BOOLEAN)                                                          \
    X(SP_BFLOAT16, "bfloat16", 13, 2, SP_FLOATING)                                                 \
    X(SP_UINT16, "uint16", 28, 2, SP_INTEGRAL)                                                     \
    X(SP_FLOAT8_E4M3FN, "float8_e4m3fn", 29, 1, SP_FLOATING)                                       \
    X(SP_FLOAT8_E5M2, "float8_e5m2", 30, 1, SP_FLOATING)                                           \
    X(SP_FLOAT8_E4M3FNUZ, "float8_e4m3fnuz", 31, 1, SP_FLOATING)                                   \
    X(SP_FLOAT8_E5M2FNUZ, "float8_e5m2fnuz", 32, 1, SP_FLOATING)                                   \
    X(SP_FLOAT8_E8M0FNU, "float8_e8m0fnu", 33, 1, SP_FLOATING)                                     \
    X(SP_UINT32, "uint32", 34, 4, SP_INTEGRAL)                                                     \
    X(SP_UINT64, "uint64", 35, 8, SP_INTEGRAL)

#define SP_DTYPE_CONSTANT(constant, name, number, bytes, class) constant = (number),
typedef enum sp_dtype { SP_NO_DTYPE, SP_DTYPES(SP_DTYPE_CONSTANT) SP_DTYPE_END } sp_dtype;
#undef SP_DTYPE_CONSTANT

/* Whether `number` is one of the constants. The other functions need one that is. */
bool sp_dtype_is_known(long number);
const char *sp_dtype_name(sp_dtype dtype);
int sp_dtype_bytes(sp_dtype dtype);
sp_dtype_class sp_dtype_class_of(sp_dtype dtype);
/* Takes any letter case, a "torch." prefix and short names (bf16, half). SP_NO_DTYPE if unknown. */
sp_dtype sp_dtype_parse(const char *name);

typedef enum sp_reduction { SP_SUM, SP_MEAN, SP_MIN, SP_MAX } sp_reduction;
