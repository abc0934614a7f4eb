/* A mixture may recompute half a block, or hold half of a large tensor, where no choice can.
 * Parting the choices on that matter raises the bound on both sides. */
#pragma once

#include "daemon/planner/solve/elimination/pricing.h"

/* Both give two conditions, which between them leave all of the part's choices. */

/* Each leaves some of its mixture. NULL if the mixture's choices agree on all that has a price. */
const sp_condition *sp_branch_on_mixture(sp_pricing *pricing, const sp_subproblem *part);
/* On its doubt about a cut, which it must have. */
const sp_condition *sp_branch_on_cut(sp_pricing *pricing, const sp_subproblem *part);
