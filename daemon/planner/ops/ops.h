/* The table of ops: schemas, meta inference and rules. */
#pragma once

#include "daemon/planner/graph/argument.h"
#include "daemon/planner/ops/rule.h"

/* Part of every cache key. Raise it when a rule's answer changes. */
enum { SP_RULES_VERSION = 3 };

typedef struct sp_op sp_op;

typedef enum sp_autocast {
    SP_AUTOCAST_NONE,
    SP_AUTOCAST_LOWER,       /* runs in autocast's dtype */
    SP_AUTOCAST_FLOAT32,     /* runs in float32 */
    SP_AUTOCAST_WIDEST,      /* runs in its operands' widest dtype */
    SP_AUTOCAST_LOWER_THREE, /* only its first three operands are lowered */
} sp_autocast;

/* Whose kernels a rule describes, where they differ. */
typedef enum sp_device_kind { SP_ANY_DEVICE, SP_CPU, SP_GPU } sp_device_kind;

typedef struct sp_call {
    const sp_op *op;
    int argument_count, operand_count;
    const sp_argument *arguments;
    const sp_meta *const *operands;
    bool grad_enabled;
    /* The results' metas as an export recorded them, if it did. ATen's rules ignore them. */
    int recorded_count;
    const sp_meta *recorded;
    sp_device_kind device;
} sp_call;

typedef struct sp_inferred {
    int output_count;
    sp_meta *outputs;
    const sp_argument *scalar; /* the result of an op that returns a number, else NULL */
    const sp_rule *rule;
} sp_inferred;

/* By full name, "aten.linear.default". NULL if it has no rule. */
const sp_op *sp_op_find(const char *name);
int sp_op_count(void);
const sp_op *sp_op_at(int index);
const char *sp_op_name(const sp_op *op);
/* Its parameters as PyTorch declares them: "(Tensor self, int dim=0)". */
const char *sp_op_schema(const sp_op *op);
/* The heading that the manual lists it under. */
const char *sp_op_family(const sp_op *op);
/* For an op that writes operand 0, the op that returns that value instead; otherwise NULL.
 * The twin takes the same arguments by position. Its result may have a wider dtype. */
const sp_op *sp_op_functional_twin(const sp_op *op);
sp_autocast sp_op_autocast(const sp_op *op);

/* An op of the user's, from an einsum-like rule: "b s k, n k -> b s n". */
const sp_op *sp_op_from_text(sp_arena *arena, const char *name, const char *rule, sp_error *error);

/* What stands for an opaque part in a graph. It is not in the table, since PyTorch has no such op.
 */
#define SP_OPAQUE_OP "shardplan.opaque.default"
const sp_op *sp_op_opaque(void);
/* Attention under a mask that is described and not built. */
#define SP_ATTENTION_OP "shardplan.attention.default"
#define SP_MERGED_ATTENTION_OP "shardplan.merged_attention.default"
/* That op or another that the runtime defines, by its name; else NULL. */
const sp_op *sp_op_of_runtime(const char *name);

/* Puts a call's arguments in schema order, named, with defaults filled in and types checked. */
bool sp_op_bind(sp_arena *arena, sp_call *call, sp_error *error);
/* Infers a bound call's results and rule, or says why PyTorch would refuse it. */
bool sp_op_infer(sp_arena *arena, sp_symbols *symbols, const sp_call *call, sp_inferred *inferred,
                 sp_error *error);
/* The rule of an op that has none: everything whole. */
sp_rule *sp_rule_fallback(sp_arena *arena, const sp_call *call, int output_count,
                          const sp_meta *outputs);
