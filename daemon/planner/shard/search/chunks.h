/* Inference plans that keep to the memory limit by running regions in slices.
 *
 * The solver knows nothing of loops. It is asked for plans as if chunks shrank every activation to
 * some share of its size, and the chunk search then tries to make that true. */
#pragma once

#include "base/stop.h"
#include "daemon/planner/shard/space/model.h"

typedef struct sp_relaxed_choice {
    bool fits;
    sp_decisions decisions;
    int64_t ticks, bound;
} sp_relaxed_choice;

typedef struct sp_chunked_request {
    const sp_model *model;
    const sp_stop *stop;
    /* The best choice without chunks, or the smallest if none fits. Its bound is the one without a
     * memory limit. */
    sp_relaxed_choice plain;
    /* The best choice of `relaxed` under the memory limit. */
    bool (*solve)(void *context, const sp_model *relaxed, sp_relaxed_choice *found,
                  sp_error *error);
    void *context;
} sp_chunked_request;

typedef struct sp_chunked_answer {
    /* The fastest that fits, if it beats the plain choice. Where nothing fits, the smallest found,
     * if chunks make it smaller. Otherwise NULL. */
    sp_plan *plan;
    int64_t bound; /* for all plans, chunked or not */
    bool cut_short;
} sp_chunked_answer;

bool sp_shard_with_chunks(const sp_chunked_request *request, sp_chunked_answer *answer,
                          sp_error *error);
