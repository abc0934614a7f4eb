/* Brings an export to the canonical graph, and infers every meta. See docs/graphs.md. */
#pragma once

#include "daemon/planner/graph/source.h"
#include "daemon/planner/graph/symbols.h"

enum {
    SP_MAX_NODES = 1000000,       /* with subgraphs inlined, and with the casts and writes we add */
    SP_MAX_SYMBOL_OPTIONS = 1024, /* bindings, and dynamic dimensions */
    SP_MAX_NESTING = 32,          /* of subgraphs */
    SP_MAX_VIEW_DEPTH = 256       /* views of views, where a write passes through them */
};

typedef struct sp_binding {
    const char *symbol;
    int64_t value;
} sp_binding;

typedef struct sp_dynamic_dim {
    const char *input;
    int dim;
} sp_dynamic_dim;

typedef struct sp_user_rule {
    const char *op, *rule;
} sp_user_rule;

/* Zeroed, it reads the graph as it is. */
typedef struct sp_graph_options {
    int binding_count, dynamic_count, rule_count;
    const sp_binding *bindings;
    const sp_dynamic_dim *dynamic;
    const sp_user_rule *rules;
    bool inference;           /* nothing requires grad */
    sp_dtype parameter_dtype; /* the stored_dtype of floating parameters */
    sp_dtype compute_dtype;   /* the whole graph runs under autocast to it */
    /* Masks are recognised and keys are not repeated. Not every runtime can run the result. */
    bool simplifies_attention;
    bool splits_keys;        /* so even a mask that all queries share must be recognised */
    bool fuses_experts;      /* see build_experts.h */
    int version;             /* see PlanOptions.graph_version */
    double expert_imbalance; /* that routed experts are priced at; 0: the default */
    bool needs_experts;      /* it is an error if none are recognised */
    sp_device_kind device;
    /* The graph is for its metas and will not run. Bound symbols become constants, and control
     * flow is a fallback instead of an error. */
    bool meta_only;
} sp_graph_options;

/* The graph lives in `arena`, and points to the source's strings. `options` may be NULL.
 * Values are numbered: inputs, then parameters, buffers and constants by first use, then results.
 */
bool sp_graph_build(sp_arena *arena, const sp_source *source, const sp_graph_options *options,
                    const sp_graph **graph, sp_error *error);
