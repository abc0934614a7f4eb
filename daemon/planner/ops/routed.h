/* A mixture's experts as one op: routed_experts(input, ids, weights, parameters..., bias).
 *
 * Each token makes a row for each expert that it chose. The op sorts the rows by expert, runs a
 * body on them, and adds up each token's results by their weights. Sizes that the data decides
 * never leave it. See docs/experts.md. */
#pragma once

#include "daemon/planner/ops/ops.h"

#define SP_ROUTED_OP "shardplan.routed_experts.default"

enum { SP_ROUTED_INPUT, SP_ROUTED_IDS, SP_ROUTED_WEIGHTS, SP_ROUTED_PARAMETERS };
enum { SP_MOST_BODY_STEPS = 64, SP_MOST_BODY_PARAMETERS = 16 };

/* A grouped kernel wants every stride to be a multiple of this many 16-bit elements, and on CUDA
 * limits the groups. */
enum { SP_GROUPED_ALIGNMENT = 8, SP_MOST_GROUPS = 1023 };

/* What backward makes again from the op's operands, and forward so need not save. It never needs
 * the result of the last product, so this takes less than running the op again. */
typedef enum sp_expert_rerun {
    SP_EXPERTS_SAVE_ALL,
    SP_EXPERTS_RERUN_CHEAP, /* the rows, and the steps before the last product that have no flops */
    SP_EXPERTS_RERUN_PRODUCTS, /* the products before the last, too */
} sp_expert_rerun;

/* "", "cheap" or "products" */
const char *sp_expert_rerun_name(sp_expert_rerun rerun);

/* For one row. `wide` shrinks with a shard of the width, which is the experts' inner dimension. */
typedef struct sp_row_bytes {
    double fixed, wide;
} sp_row_bytes;

typedef struct sp_body_parameter {
    bool is_per_expert; /* along dimension 0 */
    int width_dim;      /* of outer x width x inner elements; 0: it has none */
    int64_t outer, inner;
} sp_body_parameter;

typedef struct sp_body_kernel {
    sp_row_bytes forward, backward; /* its traffic, without the matrices' */
    int gradient_count;             /* of its operands */
    int matrices;                   /* the parameter of a product, else -1 */
    int64_t columns, depth;
    bool has_wide_columns, has_wide_depth;
} sp_body_kernel;

/* What is allocated while one kernel runs. */
typedef struct sp_body_moment {
    sp_row_bytes rows;
    unsigned gradients; /* bit p: that of parameter p */
} sp_body_moment;

typedef struct sp_expert_body {
    int parameter_count, kernel_count;
    sp_body_parameter parameters[SP_MOST_BODY_PARAMETERS];
    bool ends_with_bias;    /* the last parameter is added to a sum over the width */
    int64_t experts, width; /* a width of 0 cannot be split */
    int64_t result_columns;
    sp_dtype result_dtype;
    bool result_has_gradient;
    sp_body_kernel kernels[SP_MOST_BODY_STEPS];
    sp_body_moment forward[SP_MOST_BODY_STEPS], backward[SP_MOST_BODY_STEPS];
    int last_product;                                  /* among the kernels */
    sp_row_bytes saved[SP_EXPERTS_RERUN_PRODUCTS + 1]; /* by sp_expert_rerun */
} sp_expert_body;

/* The rule's part. A mesh axis may split `tokens` and `experts` together, and so route rows. */
typedef struct sp_routing {
    const sp_expert_body *body;
    int tokens, experts, width; /* factors; there may be no width, which is -1 */
    int64_t choices;
    double imbalance;
    double input_bytes, result_bytes; /* of a row */
    const sp_meta *const *parameters;
    bool input_has_gradient, weights_have_gradient;
    bool loops_on_gpu; /* CUDA has no grouped kernel for it */
} sp_routing;

/* What the fullest device has of the factors, and how many ranks send it rows, itself included. */
typedef struct sp_routed_shard {
    int64_t tokens, experts, width, ranks;
    sp_expert_rerun rerun;
} sp_routed_shard;

/* The op for one body, which must outlive it. No graph can name it. */
const sp_op *sp_op_routed(sp_arena *arena, const sp_expert_body *body);

/* Whether it has experts whose last product has a backward. */
bool sp_may_rerun_experts(const sp_rule *rule);
sp_routed_shard sp_unsplit_shard(const sp_rule *rule);
/* The rows that its tokens make for the experts of those ranks, and those that its experts get. */
double sp_rows_sent(const sp_rule *rule, sp_routed_shard shard);
double sp_rows_received(const sp_rule *rule, sp_routed_shard shard);
double sp_shard_row_bytes(const sp_rule *rule, sp_routed_shard shard, sp_row_bytes bytes);
double sp_shard_parameter_bytes(const sp_rule *rule, sp_routed_shard shard, int parameter);
/* Besides the rule's own scratch of this life. */
int64_t sp_routed_scratch_bytes(const sp_rule *rule, sp_routed_shard shard, int life);
