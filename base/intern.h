/* Numbers distinct byte strings 0, 1, 2, ... in order of first sight: our one hash table.
 * Structs used as keys must have their padding zeroed. */
#pragma once

#include "base/arena.h"

typedef struct sp_interned {
    const void *bytes; /* a copy, with a NUL after it */
    size_t length;
    uint64_t hash;
    void *value; /* the user's; starts NULL */
} sp_interned;

/* Start with `sp_intern_table table = {arena}`. */
typedef struct sp_intern_table {
    sp_arena *arena;
    SP_LIST(sp_interned) keys;
    int *slots; /* key number + 1 */
    size_t slot_count;
} sp_intern_table;

/* The key's number. `added` may be NULL. */
int sp_intern(sp_intern_table *table, const void *bytes, size_t length, bool *added);
/* -1 when absent. */
int sp_intern_find(const sp_intern_table *table, const void *bytes, size_t length);
/* Where the key's value is kept, until the next key is added. */
void **sp_intern_value(sp_intern_table *table, const void *bytes, size_t length);
