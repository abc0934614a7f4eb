/* What attention's rule tells the strategies that split its keys along with its queries. Query, key
 * and value are operands 0 to 2. */
#pragma once

#include "daemon/planner/ops/rule.h"

enum { SP_BATCH_DIM, SP_HEADS_DIM, SP_SEQUENCE_DIM, SP_WIDTH_DIM };

/* The queries that a mask is built for at a time. The runtime's attention.py has the same. */
enum { SP_QUERY_TILE = 512 };

typedef enum sp_attention_kernel {
    SP_ATTENTION_MATH, /* holds all the scores */
    SP_ATTENTION_CPU_FLASH,
    SP_ATTENTION_FLASH, /* or cuDNN's, which needs about as much */
    SP_ATTENTION_EFFICIENT,
    SP_ATTENTION_UNFUSED_FLEX, /* holds all the scores, but does not save them */
} sp_attention_kernel;

typedef struct sp_sequence {
    int queries, keys; /* the factors */
    /* Why the keys must be whole, such as "it has dropout". The rest holds only if this is NULL. */
    const char *obstacle;
    /* Query i sees the keys from i + lowest to i + highest, which lie within the lengths. */
    int64_t lowest, highest;
    sp_attention_kernel kernel; /* that runs on a block of keys */
    bool runs_in_tiles;         /* of queries, each with its piece of the mask */
    bool is_capped;
    /* A tile's at a time, even where the sequence is whole. */
    bool always_holds_scores;
} sp_sequence;

/* Where no kernel is fused: the keys of a tile, as in the runtime's attention_blocks.py, and the
 * bytes that it holds for each score. */
int64_t sp_key_tile(bool is_gpu);
int sp_bytes_of_score(sp_dtype dtype, bool is_capped, bool is_backward);

/* The share of their scores that the band has, for the busiest `queries` in a row of `length`. */
double sp_busiest_share(const sp_band *band, double length, double queries);
