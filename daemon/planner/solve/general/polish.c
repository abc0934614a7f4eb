#include "daemon/planner/solve/general/polish.h"

#include "base/checked.h"
#include "daemon/planner/solve/general/relaxation.h"

#include <math.h>

/* A loose walk buys memory this far above its price and sells it this far below. Points without a
 * price get a share of the total as their fine. */
static const double MARGIN = 0.2, BASE_FINE = 0.02;
/* Fines grow slowly at first, so that the cheapest savings are the ones taken. */
static const double GROWTH_PER_SWEEP = 0.03, HURRIED_GROWTH = 8;

enum { MOST_REPAIR_SWEEPS = 120, HURRIED_REPAIR_SWEEPS = 8 };

/* No saving outweighs this fine on one unit. */
static const double PROHIBITIVE = 1e19;

static double total_price(const sp_walk *walk, const double *prices)
{
    double total = 0;
    for (int t = 0; t < walk->model->point_count; t++)
        total += prices[t];
    return total;
}

static void set_penalty(sp_walk *walk, const double *prices, double reward, double fine,
                        double base_fine)
{
    for (int t = 0; t < walk->model->point_count; t++) {
        walk->rewards[t] = reward * prices[t];
        walk->fines[t] = fine * prices[t] + base_fine;
    }
    sp_walk_refresh(walk);
}

void sp_walk_loosen(sp_walk *walk, const double *prices)
{
    set_penalty(walk, prices, 1 - MARGIN, 1 + MARGIN, BASE_FINE * total_price(walk, prices));
}

void sp_walk_tighten(sp_walk *walk)
{
    set_penalty(walk, walk->rewards, 0, 0, PROHIBITIVE);
}

/* Raises the fines where the walk overflows, and sets the prices at which to look for moves. */
static void raise_fines(sp_walk *walk, double growth, double least_total, double *asking)
{
    const int points = walk->model->point_count;
    int overflowing = 0;
    for (int t = 0; t < points; t++)
        overflowing += walk->headroom[t] < 0;
    for (int t = 0; t < points; t++) {
        if (walk->headroom[t] < 0)
            walk->fines[t] =
                fmin(growth * fmax(walk->fines[t], least_total / overflowing), PROHIBITIVE);
        asking[t] = walk->headroom[t] < 0 ? walk->fines[t] : walk->rewards[t];
    }
    sp_walk_refresh(walk);
}

static void repair(sp_arena *arena, sp_walk *walk, const double *prices, double scale)
{
    sp_arena *scratch = sp_arena_child(arena);
    double *asking = SP_NEW(scratch, double, walk->model->point_count);
    double roomiest = 1;
    for (int t = 0; t < walk->model->point_count; t++)
        roomiest = fmax(roomiest, (double)walk->model->capacity[t]);
    const double total = total_price(walk, prices);
    const double least_total = BASE_FINE / 2 * (total > 0 ? total : scale / roomiest);
    sp_meter *meter = &walk->effort->meter;
    set_penalty(walk, prices, 1 - MARGIN / 2, 1, 0);
    int hurried = 0;
    for (int sweep = 0; sweep < MOST_REPAIR_SWEEPS && hurried < HURRIED_REPAIR_SWEEPS &&
                        !sp_walk_feasible(walk) && !sp_meter_cancelled(meter);
         sweep++) {
        hurried += sp_meter_spent(meter);
        raise_fines(walk, hurried ? HURRIED_GROWTH : 1 + GROWTH_PER_SWEEP * (sweep + 1),
                    least_total, asking);
        sp_walk_forest(walk, asking, 1);
    }
    sp_arena_destroy(scratch);
}

void sp_walk_settle(sp_arena *arena, sp_walk *walk, const double *prices, double scale, int sweeps)
{
    if (!sp_walk_feasible(walk))
        repair(arena, walk, prices, scale);
    if (!sp_walk_feasible(walk))
        return;
    sp_walk_tighten(walk);
    for (int sweep = 0; sweep < sweeps && !sp_meter_spent(&walk->effort->meter); sweep++) {
        const double progress = (double)sweep / (double)sp_max(sweeps - 1, 1);
        sp_walk_forest(walk, prices, 1 - progress * progress);
    }
}
