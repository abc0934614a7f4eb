/* The inner factors that a dimension has elsewhere in the graph. The rows of a matmul may
 * be a flattened batch x sequence, its columns a fused QKV; knowing so, it can split them the way
 * its neighbours do. */
#pragma once

#include "daemon/planner/graph/graph.h"
#include "daemon/planner/layout/layout.h"

enum { SP_MAX_CUTS = 3 };

/* No padding: it is part of keys. */
typedef struct sp_inner_factors {
    /* Ascending, each dividing the next and the size: [64, 1024] flattened has the cut 64. */
    int32_t cut_count, section_count;
    int64_t cuts[SP_MAX_CUTS];
    int64_t sections[SP_MAX_SECTIONS];
} sp_inner_factors;

/* By node, then by factor of its rule. A node's entry is NULL when none of its factors has any. */
const sp_inner_factors *const *sp_find_inner_factors(sp_arena *arena, const sp_graph *graph);
/* By factor: those that one call's operands show by their layouts. */
const sp_inner_factors *sp_inner_factors_of_layouts(sp_arena *arena, const sp_rule *rule,
                                                    const sp_meta *const *operands,
                                                    const sp_layout *layouts);
/* Rewrites that use a shard's offset need the shard to be one run of the factor. */
sp_factor_set sp_plain_factors(const sp_rule *rule);
