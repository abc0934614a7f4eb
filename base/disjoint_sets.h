/* Disjoint sets of the numbers below a count, kept as an array of parents. */
#pragma once

#include "base/arena.h"

/* Each number in a set of its own. */
static inline int *sp_sets_create(sp_arena *arena, int count)
{
    int *parents = SP_NEW(arena, int, count);
    for (int member = 0; member < count; member++)
        parents[member] = member;
    return parents;
}

static inline int sp_set_root(int *parents, int member)
{
    while (parents[member] != member)
        member = parents[member] = parents[parents[member]];
    return member;
}
