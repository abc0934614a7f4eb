/* An op's parameters, parsed from PyTorch's notation, and the binding of arguments to them. */
#pragma once

#include "daemon/planner/ops/ops.h"

enum { SP_MAX_PARAMETERS = 16 };

typedef struct sp_parameter_type {
    const char *name, *described;
    sp_argument_kind kind;
    unsigned accepted; /* bit k: an argument of kind k */
} sp_parameter_type;

typedef struct sp_parameter {
    char name[24];
    const sp_parameter_type *type;
    bool optional, is_list, optional_items, has_default;
    int length; /* of int[2]: one number stands for that many */
    sp_argument default_value;
    /* What default_value points to. */
    sp_argument default_items[3];
    char default_text[12];
} sp_parameter;

typedef struct sp_schema {
    int count;
    const sp_parameter *parameters;
} sp_schema;

/* Reads "(Tensor self, int dim=0)" from the table of ops, and returns the number of parameters. */
int sp_schema_parse(const char *text, sp_parameter parameters[SP_MAX_PARAMETERS]);
bool sp_schema_bind(sp_arena *arena, sp_schema schema, sp_call *call, sp_error *error);
