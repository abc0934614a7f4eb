/* The solver's estimate of what the rest of a pipeline's stage holds beside one chunk. */
#pragma once

#include "daemon/planner/shard/space/memory.h"

/* Counts state and saved activations as often as the settings' sp_chunk_terms say. */
void sp_add_stage_holds(const sp_space *space, sp_hold_list *holds);
