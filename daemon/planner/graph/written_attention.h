/* Recognises the attention that PyTorch has no op for, so that models write it out. It has a cap on
 * its scores, or sinks, or both:
 *
 *     scores = tanh(query @ key.transpose(2, 3) * scale / cap) * cap + mask
 *     softmax(cat([scores, sinks.expand(batch, heads, queries, 1)], -1), -1)[..., :-1] @ value
 */
#pragma once

#include "daemon/planner/graph/builder.h"

enum { SP_MOST_WRITTEN_VALUES = 32 };

typedef struct sp_written_attention {
    int query, key, mask, sinks; /* values; the last two may be -1. Sinks are 1 x heads x 1 x 1 */
    double scale, cap;           /* the cap is 0 if there is none */
    /* Those between them and the weights, which one op would not compute. */
    int between[SP_MOST_WRITTEN_VALUES], between_count;
} sp_written_attention;

/* `weights` is the left side of the last product, which runs in `dtype`. It changes nothing. */
bool sp_recognise_written_attention(const sp_graph_builder *builder, int weights, sp_dtype dtype,
                                    sp_written_attention *found);
/* Leaves out what lies between, unless something else reads it. */
void sp_bypass_written_attention(sp_graph_builder *builder, const sp_written_attention *found);
