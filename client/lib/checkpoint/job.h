/* The job that writes a checkpoint: a safetensors file for each rank, and the boxes to fill them.
 */
#pragma once

#include "client/lib/checkpoint/checkpoint.h"

int sp_reshard_ranks(const Shardplan__V1__ReshardRequest *request);

/* Gives the job the checkpoint's files, and after them `outputs` blank ones. */
void sp_list_inputs(sp_arena *arena, const sp_checkpoint *checkpoint, int outputs,
                    Shardplan__V1__Job *job);

/* Its files are the checkpoint's, then one for each rank, whose path is a bare name so far. */
bool sp_reshard_job(sp_arena *arena, const sp_checkpoint *checkpoint,
                    const Shardplan__V1__ReshardResponse *moves, int ranks, Shardplan__V1__Job *job,
                    sp_error *error);
