/* From a relaxation to a choice. */
#pragma once

#include "daemon/planner/solve/general/relaxation.h"

/* Fixes the nodes over `rounds` rounds, the surest and weightiest first, and lets messages and
 * prices adapt in between. Ends with every node in `relaxation->fixed`: once the meter is spent,
 * the rest is fixed in one pass. The choice may overflow or be forbidden. False if cancelled. */
bool sp_round(sp_arena *arena, sp_relaxation *relaxation, int rounds);
