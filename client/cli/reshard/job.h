/* The job that writes a checkpoint: a safetensors file for each rank, and the boxes to fill them.
 */
#pragma once

#include "client/cli/reshard/checkpoint.h"

/* Its files are the checkpoint's, then one for each rank, whose path is a bare name so far. */
bool sp_reshard_job(sp_arena *arena, const sp_checkpoint *checkpoint,
                    const Shardplan__V1__ReshardResponse *moves, int ranks, Shardplan__V1__Job *job,
                    sp_error *error);
