/* The memory and time of a program that frees each tensor after its last use. */
#pragma once

#include "daemon/planner/cost/cluster.h"
#include "daemon/planner/program/program.h"

typedef struct sp_tensor_usage {
    int producer, output; /* the step, or -1, and which of its outputs */
    int last_use;
    int storage; /* the tensor whose memory it lies in: itself, unless it is a view */
    /* Of a tensor that is its own storage: its size, and the last step that it is held for. */
    int64_t storage_bytes;
    int storage_end;
} sp_tensor_usage;

typedef struct sp_instruction_usage {
    int64_t live_bytes; /* as it starts */
    int64_t made_bytes; /* of its outputs */
    int64_t peak_bytes; /* those two and its temporaries */
    double seconds;
} sp_instruction_usage;

typedef struct sp_usage {
    sp_tensor_usage *tensors;
    sp_instruction_usage *steps; /* with one more, for the end */
    int64_t peak_bytes;
    int peak_step;
    /* Only what chunking changes: launches, memory traffic and work that is done twice. */
    double seconds;
} sp_usage;

typedef struct sp_loop_usage {
    int64_t output_bytes; /* allocated before the first chunk */
    int64_t peak_bytes;   /* those and the body's peak */
    double seconds;
} sp_loop_usage;

/* Also sets the strides of the program's tensors. */
sp_usage sp_program_measure(sp_arena *arena, const sp_cluster *cluster, sp_program *program);
/* Of a loop over tensors of `program`, whose strides are set. Also prepares its body's inputs. */
sp_loop_usage sp_loop_measure(sp_arena *arena, const sp_cluster *cluster, const sp_program *program,
                              const sp_instruction *step);
