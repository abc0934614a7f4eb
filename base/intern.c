#include "base/intern.h"

#include <string.h>
#include <xxhash.h>

static int *find_slot(const sp_intern_table *table, const void *bytes, size_t length, uint64_t hash)
{
    for (size_t at = hash;; at++) {
        int *slot = &table->slots[at & (table->slot_count - 1)];
        if (!*slot)
            return slot;
        const sp_interned *key = &table->keys.items[*slot - 1];
        if (key->hash == hash && key->length == length &&
            (!length || memcmp(key->bytes, bytes, length) == 0))
            return slot;
    }
}

static void grow(sp_intern_table *table)
{
    const size_t slot_count = table->slot_count ? 4 * table->slot_count : 64;
    table->slots = SP_NEW(table->arena, int, slot_count);
    table->slot_count = slot_count;
    for (int i = 0; i < table->keys.count; i++) {
        const sp_interned *key = &table->keys.items[i];
        *find_slot(table, key->bytes, key->length, key->hash) = i + 1;
    }
}

int sp_intern(sp_intern_table *table, const void *bytes, size_t length, bool *added)
{
    if (2 * (size_t)table->keys.count >= table->slot_count)
        grow(table);
    const uint64_t hash = XXH3_64bits(bytes, length);
    int *slot = find_slot(table, bytes, length, hash);
    if (added)
        *added = !*slot;
    if (!*slot) {
        const sp_interned key = {sp_strndup(table->arena, bytes, length), length, hash};
        *SP_PUSH(table->arena, &table->keys) = key;
        *slot = table->keys.count;
    }
    return *slot - 1;
}

int sp_intern_find(const sp_intern_table *table, const void *bytes, size_t length)
{
    if (!table->slot_count)
        return -1;
    return *find_slot(table, bytes, length, XXH3_64bits(bytes, length)) - 1;
}

void **sp_intern_value(sp_intern_table *table, const void *bytes, size_t length)
{
    const int number = sp_intern(table, bytes, length, NULL);
    return &table->keys.items[number].value;
}
