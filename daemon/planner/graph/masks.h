/* Recognises an attention mask from the ops that build it. See docs/attention.md. */
#pragma once

#include "daemon/planner/graph/builder.h"

/* Query i sees key j if every part that is present allows it. */
typedef struct sp_mask_pattern {
    /* lowest <= j - i <= highest */
    bool has_lowest, has_highest;
    sp_size lowest, highest;
    /* Values, or -1. Each has the batch and then the keys as its only dimensions that may be longer
     * than 1. Key j is seen if keys[j] is not 0, or with `keys_inverted` if it is; and if
     * segments[i] equals segments[j]. */
    int keys, segments;
    bool keys_inverted;
} sp_mask_pattern;

/* Words for the user if attention reads a large mask of queries by keys; else NULL. */
const char *sp_dense_mask_warning(sp_arena *arena, const sp_graph *graph);

/* `scores` is batch x heads x queries x keys. It adds no node and no guard. With sinks, every
 * query has something to weigh besides its keys. */
bool sp_recognise_mask(const sp_graph_builder *builder, int mask, const sp_shape *scores,
                       bool has_sinks, sp_mask_pattern *pattern);
