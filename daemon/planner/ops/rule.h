/* What an op's rule says about one call. Strategies, index tracing and flop counts all derive from
 * this, and never ask which op they hold.
 *
 * Dimensions are bound to factors, as einsum binds them to letters. Computing the op on a slice of
 * a factor, with every tensor that has the factor sliced alike, gives that slice of the result. */
#pragma once

#include "daemon/planner/graph/size.h"

enum { SP_MAX_FACTORS = 64, SP_MAX_SECTIONS = 8 };

typedef uint64_t sp_factor_set; /* bit f: factor f */

typedef enum sp_factor_kind {
    SP_FACTOR_PASS,   /* every output has it; slices are independent */
    SP_FACTOR_REDUCE, /* no output has it; slices give partial results */
    /* The op computes over it, and can split it only by an exchange inside the op (batch norm's
     * batch, softmax's row). Outputs that have it are split; the others come out whole. */
    SP_FACTOR_SYNC,
    SP_FACTOR_WHOLE, /* the op computes over it and needs all of it */
} sp_factor_kind;

typedef struct sp_factor {
    sp_size size;
    sp_factor_kind kind;
    sp_reduction reduction; /* of SP_FACTOR_REDUCE; min and max only where no gradient flows */
    bool even_only;         /* shards must be equal */
    bool no_empty_shard;    /* PyTorch's kernel refuses an empty slice of it */
    bool never_split;       /* the data decides its size, or that of a dimension that has it */
    sp_factor_set sources;  /* the operands' factors that this one is cut or computed from */
} sp_factor;

static inline bool sp_factor_may_split(const sp_factor *factor)
{
    return factor->kind != SP_FACTOR_WHOLE && !factor->never_split;
}

/* A dimension is the product of its factors, major first. One with no factors is needed whole
 * and comes from nowhere: a broadcast dimension of size 1, or a new one. */
typedef struct sp_dim_factors {
    uint8_t count;
    uint8_t factor[SP_MAX_RANK];
} sp_dim_factors;

static inline sp_factor_set sp_factors_of_dim(const sp_dim_factors *dim)
{
    sp_factor_set factors = 0;
    for (int i = 0; i < dim->count; i++)
        factors |= (sp_factor_set)1 << dim->factor[i];
    return factors;
}

typedef struct sp_rule_tensor {
    int rank;
    sp_dim_factors dim[SP_MAX_RANK];
    /* With section_count > 0, dimension section_dim is a row of sections of these sizes (a fused
     * QKV). Its one factor, even_only, divides each section and is the major part of each. */
    int section_count, section_dim;
    const int64_t *sections;

    bool saved; /* backward needs it; set only when this call does have a backward */
    /* Operands only. */
    bool no_gradient; /* none flows to it, even if it requires one */
    bool meta_only;   /* its values are not read (new_zeros, type_as): any layout will do */
    bool updated;     /* written in place besides the outputs: running statistics */
    bool sparse_read; /* only about as much of it is read as the output holds: a lookup table */
} sp_rule_tensor;

static inline sp_factor_set sp_factors_of_tensor(const sp_rule_tensor *tensor)
{
    sp_factor_set factors = 0;
    for (int d = 0; d < tensor->rank; d++)
        factors |= sp_factors_of_dim(&tensor->dim[d]);
    return factors;
}

typedef enum sp_alias {
    SP_ALIAS_NONE,
    SP_ALIAS_VIEW,     /* the outputs are views of operand 0, and as contiguous as it is */
    SP_ALIAS_STRIDED,  /* views that are not contiguous: transpose, expand, an inner slice */
    SP_ALIAS_IF_DENSE, /* a view of a contiguous operand, otherwise a copy: reshape, contiguous */
} sp_alias;

/* How an op lays out its results in memory. */
typedef enum sp_result_order {
    SP_ORDER_ROW_MAJOR,  /* unless they are views */
    SP_ORDER_CONTIGUOUS, /* row-major, so a view of an operand that is not must be a copy */
    SP_ORDER_AS_OPERAND, /* as the first operand of the result's shape lies */
    SP_ORDER_BY_GROUPS,  /* einsum: batch dimensions, then the left operand's, then the right's */
    /* Fused attention follows its query, which as a rule has the heads inside the sequence. */
    SP_ORDER_HEADS_INSIDE,
} sp_result_order;

/* The sort of kernel that PyTorch runs, which tells what it copies on the way. */
typedef enum sp_kernel {
    SP_KERNEL_OTHER,           /* nothing but its scratch */
    SP_KERNEL_POINTWISE,       /* promotes its operands to the result's dtype */
    SP_KERNEL_DROPOUT,         /* draws a mask, and promotes it */
    SP_KERNEL_SUM,             /* casts its operand to the result's dtype */
    SP_KERNEL_MEAN,            /* likewise, but to float32 at least */
    SP_KERNEL_ROWS,            /* wants operand 0 contiguous: softmax, the norms */
    SP_KERNEL_PRODUCT,         /* BLAS; see sp_product */
    SP_KERNEL_CONVOLUTION,     /* of an image and a weight; see sp_convolution */
    SP_KERNEL_FUSED_ATTENTION, /* of query, key, value and perhaps a mask, the first three 4-D */
} sp_kernel;

/* A product of two matrices, in batches. */
typedef struct sp_product {
    int left, right; /* operands */
    sp_factor_set batch, contracted;
} sp_product;

typedef struct sp_convolution {
    bool transposed, strided;
} sp_convolution;

/* Query i sees the keys from i + lowest to i + highest. */
typedef struct sp_band {
    int queries; /* the factor */
    double keys, lowest, highest;
    /* What a slice of the queries costs: a mask of queries by keys, a second result. */
    bool slices_need_mask, slices_are_merged;
} sp_band;

/* An all-reduce inside the op, over the mesh axes that split any of `when_split`. */
typedef struct sp_exchange {
    sp_factor_set when_split;
    sp_factor_set elements; /* it moves `per_element` numbers for each point of these factors */
    int per_element;
    sp_dtype dtype;
    bool backward;
} sp_exchange;

/* How a call changes on a shard. "Extent" and "offset" are the shard's, in `factor`.
 * The values are those of Rewrite.Kind in plan.proto, which defines each. */
typedef enum sp_rewrite_kind {
    SP_REWRITE_LOCAL_SHAPE = 1,
    SP_REWRITE_SCALE_ARGUMENT = 2,
    SP_REWRITE_OFFSET_ARGUMENT = 3,
    SP_REWRITE_SLICE_RESULT = 4,
    SP_REWRITE_ADD_ONCE = 5,
    SP_REWRITE_MEAN = 6,
    SP_REWRITE_MASKED_LOOKUP = 7,
    SP_REWRITE_RANDOM = 8,
    SP_REWRITE_CAUSAL_OFFSET = 9,
    SP_REWRITE_SYNC_STATISTICS = 10,
    SP_REWRITE_SYNC_SOFTMAX = 11,
    SP_REWRITE_SYNC_EXTREME = 12,
    SP_REWRITE_CLASS_LOSS = 13,
    SP_REWRITE_RESHAPE = 14,
    SP_REWRITE_SYNC_MOMENTS = 15,
    SP_REWRITE_GROUP_ENDS = 16,
    SP_REWRITE_LOCAL_EXPERTS = 100,
} sp_rewrite_kind;

typedef struct sp_rewrite {
    sp_rewrite_kind kind;
    /* It applies when one of these is split. SP_REWRITE_RANDOM always applies. */
    sp_factor_set factors;
    const char *argument;
    int64_t amount;
    const char *variant;
} sp_rewrite;

/* A tensor that only the kernel sees: a dropout mask, attention's row statistics, log-softmax
 * inside a loss. It has one element for each point of `factors`. */
typedef struct sp_scratch {
    sp_factor_set factors;
    int element_bytes;
    enum { SP_SCRATCH_FORWARD, SP_SCRATCH_SAVED, SP_SCRATCH_BACKWARD } life;
} sp_scratch;

typedef struct sp_rule {
    int factor_count, operand_count, output_count;
    const sp_factor *factors;
    const sp_rule_tensor *operands, *outputs;

    /* Each entry is a set of operands (bit i: operand i). If exactly those are partial sums and
     * the others whole, the outputs are partial sums. add: {a, b}. mul: {a} and {b}. */
    int linear_count;
    const uint64_t *linear;
    /* It may divide by zero or multiply by infinity. Shares of opposite signs would then add up to
     * NaN, so no strategy passes a partial sum through it. */
    bool may_scale_infinitely;

    /* Matmul, convolution and attention flops of the whole forward call, 2 per multiply-add.
     * A shard does its share of each factor that is split. */
    double flops;
    double flop_share;   /* the part of them that kernels really do: 0.5 under a causal mask */
    const sp_band *band; /* of attention that skips keys by their place; else NULL */
    const struct sp_sequence *sequence; /* of any attention; else NULL */

    const struct sp_routing *routing; /* of a mixture's experts (routed.h); else NULL */

    /* Its backward is the user's code, which may clip, so it needs the whole gradient. */
    bool backward_may_be_nonlinear;
    bool runs_once; /* it has side effects, so its block is never recomputed */

    sp_alias alias;
    unsigned moved_dims; /* of a view that only reorders dimensions; bit d: dimension d moves */
    sp_result_order result_order;
    sp_kernel kernel;
    union {
        sp_product product;
        sp_convolution convolution;
    };
    int exchange_count, rewrite_count, scratch_count;
    const sp_exchange *exchanges;
    const sp_rewrite *rewrites;
    const sp_scratch *scratch;

    /* Strategy names show only the first `named_dims` dimensions while the others are whole
     * (0: all), and operand `named_weight` as the weight (0: all operands). */
    int named_dims, named_weight;
    const char *sync_name; /* "SYNC_BN"; set when there is an SP_FACTOR_SYNC */
} sp_rule;

/* The flop_share of the busiest slice of `queries` queries, for a rule with a band. */
double sp_band_share(const sp_rule *rule, int64_t queries);

/* Whether partial sums of these operands may pass, by the rule's linear set number `index`. */
static inline bool sp_rule_passes_partials(const sp_rule *rule, int index, uint64_t partial)
{
    return !rule->may_scale_infinitely && !(rule->linear[index] & ~partial);
}

static inline bool sp_rule_adds_two_terms(const sp_rule *rule)
{
    return rule->kernel == SP_KERNEL_POINTWISE && rule->operand_count == 2 && rule->linear_count &&
           __builtin_popcountll(rule->linear[0]) == 2;
}
