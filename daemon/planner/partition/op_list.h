/* Lists of ops as users write them: "aten.add.Tensor", "aten.add", "add:float16:bfloat16". */
#pragma once

#include "base/dtype.h"
#include "base/intern.h"

typedef uint64_t sp_dtype_set; /* bit d: sp_dtype d */

#define SP_ANY_DTYPE (~(sp_dtype_set)0)

typedef struct sp_names {
    int count;
    const char *const *items;
} sp_names;

typedef struct sp_op_list {
    sp_intern_table ops; /* full names, with or without an overload; values are sp_dtype_set* */
} sp_op_list;

bool sp_op_list_parse(sp_arena *arena, sp_names names, sp_op_list *list, sp_error *error);
/* The dtypes for which a node's op is listed: none if it is not. */
sp_dtype_set sp_op_list_dtypes(const sp_op_list *list, const char *op);
/* For a listed op that has no rule and is none of `graph_ops`, words that say so; else NULL. */
const char *sp_op_list_doubt(sp_arena *arena, const sp_op_list *list, int index,
                             const sp_intern_table *graph_ops);
