/* Puts the boxes of a checkpoint's files together into whole tensors. */
#pragma once

#include "client/lib/checkpoint/checkpoint.h"

/* Fills in `tensors` and `bytes` from `files`. A tensor ends where its last box does. Of equal
 * boxes one is used; boxes that overlap otherwise, or leave a gap, are an error. */
bool sp_assemble_tensors(sp_arena *arena, sp_checkpoint *checkpoint, sp_error *error);
