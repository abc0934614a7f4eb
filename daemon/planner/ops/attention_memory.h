/* Which kernel runs a call of attention, and what that kernel saves and allocates. */
#pragma once

#include "daemon/planner/ops/builder.h"
#include "daemon/planner/ops/sequence.h"

typedef enum sp_attention_caller {
    SP_CALLS_PYTORCHS_OP,
    SP_CALLS_OUR_OP,
    SP_CALLS_FLEX,
    /* One kernel, by its own op. */
    SP_CALLS_CPU_KERNEL,
    SP_CALLS_FLASH_KERNEL,
    SP_CALLS_EFFICIENT_KERNEL,
    SP_CALLS_CUDNN_KERNEL,
} sp_attention_caller;

typedef struct sp_attention {
    sp_tensor *q, *k, *v, *y;
    sp_tensor *mask, *key_mask, *segments, *sinks; /* each may be NULL */
    bool has_lowest, has_highest, drops;
    bool is_merged;  /* from blocks of keys, even where the sequence is whole */
    bool is_capped;  /* its scores pass through tanh, which no fused kernel has */
    bool is_grouped; /* key or value has fewer heads, as for enable_gqa */
    sp_size lowest, highest;
    sp_attention_caller caller;
    sp_tensor scores;   /* [..., l, s]; never an output */
    sp_factor_set rows; /* all of the scores' factors but the keys */
    int length, keys;   /* factors */
} sp_attention;

/* Where the data decides, the one that needs most. */
sp_attention_kernel sp_attention_kernel_of(const sp_builder *b, const sp_attention *a);
/* Whether the kernel cannot apply the mask itself, so that tiles of it are built. */
bool sp_attention_runs_in_tiles(const sp_attention *a, sp_attention_kernel kernel);
void sp_attention_account_memory(sp_builder *b, sp_attention *a, sp_attention_kernel kernel);
