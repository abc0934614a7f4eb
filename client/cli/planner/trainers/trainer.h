/* Other people's trainers: what their flags can express, and how they spell it. */
#pragma once

#include "base/text.h"
#include "client/cli/planner/view.h"

/* How data-parallel ranks keep parameters, from the fastest to the leanest. */
typedef enum sp_sharding_stage {
    SP_UNSHARDED,     /* DDP */
    SP_HELD_FOR_STEP, /* ZeRO-1 */
    SP_KEPT_GATHERED, /* ZeRO-2; FSDP without resharding after forward */
    SP_FULLY_SHARDED, /* ZeRO-3 */
    SP_SHARDING_END
} sp_sharding_stage;

typedef enum sp_checkpointing {
    SP_CHECKPOINT_NONE,
    SP_CHECKPOINT_SELECTIVE,
    SP_CHECKPOINT_SOME_BLOCKS, /* as few as will fit, which may be none or all */
    SP_CHECKPOINT_FULL,
    SP_CHECKPOINT_END
} sp_checkpointing;

/* One setting of a trainer's flags. The five degrees multiply to the devices. */
typedef struct sp_recipe {
    int64_t pipeline, replicas, shards, context, tensor;
    int64_t expert; /* the innermost devices of those, which are offered to experts; or 1 */
    sp_sharding_stage sharding;
    sp_checkpointing checkpointing;
    const char *schedule; /* of a pipeline; NULL: any */

    /* Once it is priced. */
    const sp_plan_message *plan;
    int64_t peak_bytes;
    const char *options; /* those of `shardplan plan` that give this plan */
} sp_recipe;

typedef struct sp_trainer_flags {
    sp_arena *arena;
    SP_LIST(char *) lines; /* a flag and its value each, or a line of a file */
    SP_LIST(char *) notes;
} sp_trainer_flags;

typedef struct sp_trainer {
    const char *name, *title;
    /* Bit s: it has sp_sharding_stage s. The second set is 0 without pipelines. */
    unsigned shardings, pipelined_shardings;
    unsigned checkpointings; /* likewise */
    bool has_zero_bubble;
    const char *attention; /* its way over a split sequence, as --attention says; or NULL */
    bool keeps_float32_state, reduces_in_float32;
    bool (*can_express)(const sp_recipe *priced);
    void (*write)(const sp_recipe *priced, sp_trainer_flags *flags);
} sp_trainer;

const char *sp_reduce_dtype_of(const sp_plan_message *plan);
/* Under a pipeline, the most that one chunk has. */
size_t sp_checkpointed_blocks(const sp_plan_message *plan);

/* It ends with {0}. */
extern const sp_trainer sp_trainers[];
