/* An op's arguments, with their types: 2 and 2.0 promote differently. */
#pragma once

#include "daemon/planner/graph/size.h"

typedef enum sp_argument_kind {
    SP_ARG_NONE,
    SP_ARG_BOOL,
    SP_ARG_INT,
    SP_ARG_FLOAT,
    SP_ARG_STRING,
    SP_ARG_DTYPE,
    SP_ARG_DEVICE,        /* text: "cpu", "cuda:0" */
    SP_ARG_LAYOUT,        /* text: "strided" */
    SP_ARG_MEMORY_FORMAT, /* text: "contiguous_format" */
    SP_ARG_TENSOR,
    SP_ARG_LIST, /* of any kind but lists */
} sp_argument_kind;

typedef struct sp_argument {
    const char *name; /* the schema's; NULL in a list, and for one given by position */
    sp_argument_kind kind;
    union {
        bool flag;
        sp_size integer;
        double real;
        const char *text;
        sp_dtype dtype;
        int operand; /* index into the call's operands */
        struct {
            int count;
            const struct sp_argument *items;
        } list;
    };
} sp_argument;

static inline bool sp_argument_has_text(const sp_argument *argument)
{
    return argument->kind == SP_ARG_STRING || argument->kind == SP_ARG_DEVICE ||
           argument->kind == SP_ARG_LAYOUT || argument->kind == SP_ARG_MEMORY_FORMAT;
}

static inline sp_argument sp_tensor_argument(int operand)
{
    return (sp_argument){.kind = SP_ARG_TENSOR, .operand = operand};
}

static inline sp_argument sp_size_argument(sp_size size)
{
    return (sp_argument){.kind = SP_ARG_INT, .integer = size};
}
