/* A mixture may recompute half a block, or hold half of a large tensor, where no choice can.
 * Parting the choices on that matter raises the bound on both sides. */
#pragma once

#include "daemon/planner/solve/elimination/pricing.h"

/* What branching on nodes of one kind has gained, beside the spread of memory that it settled. */
typedef struct sp_branching_record {
    double gained, spread;
} sp_branching_record;

typedef struct sp_branching {
    const sp_condition *sides;   /* two, which between them leave all of the part's choices */
    sp_branching_record *record; /* may be NULL */
    double spread;
} sp_branching;

/* Each side leaves some of the mixture. No sides if its choices agree on all that has a price. */
sp_branching sp_branch_on_mixture(sp_pricing *pricing, const sp_subproblem *part);
/* On the part's doubt about a cut, which it must have. */
sp_branching sp_branch_on_cut(sp_pricing *pricing, const sp_subproblem *part);
/* By how much the estimates of its sides rose. Alike nodes are then preferred, or avoided. */
void sp_note_gains(const sp_branching *branching, double first, double second);
