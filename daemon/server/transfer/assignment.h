/* Checks a job, and splits it into each worker's assignment. */
#pragma once

#include "base/arena.h"
#include "shardplan/v1/transfer.pb-c.h"

typedef struct sp_job_extent {
    int64_t ranks, bytes; /* those that its transfers write */
    int64_t transfers;
} sp_job_extent;

/* Whether boxes lie within their shards, and shards within their files, is left to the workers. */
bool sp_job_check(const Shardplan__V1__Job *job, sp_job_extent *extent, sp_error *error);

/* The assignment is valid until this returns. */
typedef void sp_assignment_sink(void *context, Shardplan__V1__Assignment *assignment);

/* Worker r mod `workers` acts for rank r. */
void sp_job_split(sp_arena *arena, const Shardplan__V1__Job *job, int workers,
                  sp_assignment_sink *sink, void *context);
