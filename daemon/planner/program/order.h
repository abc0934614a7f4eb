/* The work of a forward pass in its order, and what the scheduler, the simulator and the verifier
 * all need to know of it. */
#pragma once

#include "daemon/planner/program/local_program.h"

typedef struct sp_slot {
    /* Of a parameter as it is stored, or converted straight from that. Such slots are in buckets.
     */
    bool is_parameter;
    bool is_gathered;    /* it moves, or is cast */
    bool is_reduced;     /* its parameter requires a gradient */
    bool stays_gathered; /* from the first microbatch to the last */
    /* Its gradient stays on the rank until the last microbatch. */
    bool is_held;
    const sp_conversion *conversion; /* NULL for a value as it was made */
    /* The slot whose memory it lies in, if backward gathers that one again; otherwise -1. */
    int regathered;
    int first_read; /* the work, or work_count for a result; -1 if it is never read */
} sp_slot;

typedef struct sp_work {
    sp_action action; /* a node, a redistribution or a loop */
    const sp_instruction *step;
    int block;    /* the recomputed block that it is in, or -1 */
    bool repeats; /* it runs again with that block */
} sp_work;

typedef struct sp_work_order {
    const sp_plan *plan;
    sp_program local;
    sp_slot *slots;
    int work_count;
    sp_work *work;
    sp_action_list backward;    /* that work in reverse, and what runs again before it */
    SP_LIST(int) backward_work; /* by action of that list */
    SP_LIST(int) results;       /* the slots that are handed out or written back */
} sp_work_order;

const sp_work_order *sp_find_order(sp_arena *arena, const sp_plan *plan);

/* The slots that work `w` reads, or the results if `w` is work_count. Returns how many. */
int sp_slots_read(const sp_work_order *order, int w, const int **slots);
/* The slot that must be gathered again for this operand of action `b` of backward; or -1. */
int sp_regathered_for(const sp_work_order *order, int b, int operand);
