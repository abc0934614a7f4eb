/* Finds the known name nearest to a mistyped one. */
#pragma once

#include "base/arena.h"

/* Start with `sp_suggestion suggestion = {typed}`, then offer every known name. */
typedef struct sp_suggestion {
    const char *typed;
    const char *nearest; /* NULL while none is near */
    int distance;
} sp_suggestion;

void sp_suggestion_offer(sp_suggestion *suggestion, const char *name);
/* "; did you mean 'NAME'?" to end a message with, or "". */
const char *sp_suggestion_text(sp_arena *arena, const sp_suggestion *suggestion);

/* Equal but for letter case, and for '-' against '_'. */
bool sp_same_name(const char *a, const char *b);
