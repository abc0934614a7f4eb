/* What one solve leaves for the next. */
#pragma once

#include "daemon/planner/solve/elimination/algebra.h"
#include "daemon/planner/solve/solve.h"

struct sp_solver_memo {
    sp_intern_table checked; /* edges' tables, by address and size */
    sp_algebra *algebra;
    sp_intern_table orders; /* as far as they go without cuts, by the ends of all edges */
};
