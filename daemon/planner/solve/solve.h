/* Chooses one option per node at the least cost under a memory limit. Knows nothing of tensors. */
#pragma once

#include "base/arena.h"
#include "base/stop.h"

/* A cost from here on marks an option or pair as forbidden; it is never added. */
#define SP_FORBIDDEN INT64_C(1000000000000000000)
#define SP_NO_LIMIT INT64_MAX

/* Costs and usages are not negative. Equal arrays should be one array: the solver does the work
 * for an address once, which is what makes repeated layers cheap. */
typedef struct sp_problem_node {
    int option_count;
    const int64_t *cost;
    /* 0, or a number up to the count of nodes. A group's nodes have their options twice over, as a
     * first and a second case, and all take the same case. Edges must connect the group. */
    int group;
} sp_problem_node;

/* Rows are the options of `from`, and columns those of `to`; of one case, where it has two. */
typedef struct sp_problem_edge {
    int from, to;
    const int64_t *cost;
    const int64_t *second_cost; /* within a group: for its second case */
} sp_problem_edge;

/* Memory that a node's option takes during [start, end). A node may have any number of holds. */
typedef struct sp_problem_hold {
    int node;
    int64_t start, end;
    const int64_t *usage;
} sp_problem_hold;

typedef struct sp_problem {
    int node_count, edge_count, hold_count;
    const sp_problem_node *nodes;
    const sp_problem_edge *edges;
    const sp_problem_hold *holds;
    int64_t usage_limit;
} sp_problem;

/* Lets problems with the same edge costs share work. Those arrays must outlive it, unchanged. */
typedef struct sp_solver_memo sp_solver_memo;
sp_solver_memo *sp_solver_memo_create(sp_arena *arena);

typedef struct sp_solve_options {
    /* The search ends when cost - bound <= gap * cost. */
    double gap;
    /* It also ends after this much work, counted as in meter.h, so that the answer
     * depends on neither the clock nor the thread count. 0: no budget. */
    int64_t work_budget;
    sp_stop stop;
    int threads;
    /* Choices that the answer must be at least as good as, where they are feasible. */
    int start_count;
    const int *const *starts;
    /* Called on the calling thread when cost or bound improve. cost < 0: nothing feasible yet. */
    void (*progress)(void *context, int64_t cost, int64_t lower_bound);
    void *progress_context;
    /* Proven by the caller. A choice within the gap of it needs no proof of its own. */
    int64_t known_bound;
    sp_solver_memo *memo; /* may be NULL */
    /* Where elimination leaves a gap, or finds nothing that fits, that is the answer. */
    bool eliminates_only;
} sp_solve_options;

typedef struct sp_solution {
    /* When nothing feasible was found, the allowed choice with the least peak, or NULL. */
    const int *choice;
    bool feasible;
    bool cut_short;      /* by the deadline */
    int64_t cost, peak;  /* of choice */
    int64_t lower_bound; /* proven; SP_FORBIDDEN when no choice can be feasible */
} sp_solution;

/* Fails only on a malformed problem or when cancelled. */
bool sp_solve(sp_arena *arena, const sp_problem *problem, const sp_solve_options *options,
              sp_solution *solution, sp_error *error);

/* The cost of a choice, SP_FORBIDDEN if it is not allowed, and its peak usage. */
int64_t sp_problem_cost(const sp_problem *problem, const int *choice);
int64_t sp_problem_peak(sp_arena *arena, const sp_problem *problem, const int *choice);
