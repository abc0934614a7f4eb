/* Ways to steer a walk. `prices` are the relaxation's. */
#pragma once

#include "daemon/planner/solve/general/walk.h"

/* Lets the walk trade memory at about its price, overflowing if that pays. */
void sp_walk_loosen(sp_walk *walk, const double *prices);
/* From now on the walk takes only what lowers the cost and overflows no further. */
void sp_walk_tighten(sp_walk *walk);

/* Makes the choice fit if it can, by raising the fines where it overflows, then spends what
 * headroom is left. `scale` is about what a good choice costs. */
void sp_walk_settle(sp_arena *arena, sp_walk *walk, const double *prices, double scale, int sweeps);
