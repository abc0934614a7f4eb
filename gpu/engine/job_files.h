/* The files of one rank's assignment: inputs open for reading, and outputs being written. */
#pragma once

#include "gpu/engine/folders.h"
#include "gpu/engine/moves.h"

typedef struct sp_job_files {
    const Shardplan__V1__Assignment *assignment;
    sp_file *files;     /* as in the assignment; the descriptor is -1 until one is open */
    sp_output *outputs; /* by the same */
} sp_job_files;

/* Opens nothing yet. The assignment must outlive them. */
sp_job_files sp_job_files_of(sp_arena *arena, const Shardplan__V1__Assignment *assignment);
/* Reserves the outputs, and writes their headers. They are to be closed after a failure too. */
bool sp_job_files_open(sp_job_files *job, const sp_folders *folders, sp_error *error);
bool sp_job_files_publish(sp_job_files *job, sp_error *error);
void sp_job_files_close(sp_job_files *job, bool keep_outputs);
