/* Arenas: a request's memory, capped, and freed in one go.
 *
 * sp_alloc never returns NULL. When memory runs out it unwinds to the innermost sp_guard of its
 * thread, so code between the two may hold nothing but arena memory: no lock, file or malloc.
 * An arena is for one thread at a time. Give each thread a child; children share the root's cap. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

typedef struct sp_arena sp_arena;

/* NULL when there is no memory. A cap of 0 means none. */
sp_arena *sp_arena_create(size_t cap);
/* Freed with its parent, or earlier by sp_arena_destroy on the parent's thread. */
sp_arena *sp_arena_child(sp_arena *parent);
void sp_arena_destroy(sp_arena *arena);
/* Forgets every allocation and child, and keeps a block for reuse. */
void sp_arena_reset(sp_arena *arena);
/* The most that the arena's whole family has held at once. */
size_t sp_arena_peak(const sp_arena *arena);

/* Zeroed and aligned to 16 bytes; to 64 from 256 bytes on, for vector loads. */
void *sp_alloc(sp_arena *arena, size_t count, size_t size) __attribute__((returns_nonnull, malloc));
/* The same, but it may not be zeroed: for room that is written before it is read. */
void *sp_reserve(sp_arena *arena, size_t count, size_t size)
    __attribute__((returns_nonnull, malloc));
/* Returns NULL instead of unwinding: for callbacks of other libraries. */
void *sp_try_alloc(sp_arena *arena, size_t count, size_t size);
void *sp_copy(sp_arena *arena, const void *items, size_t count, size_t size)
    __attribute__((returns_nonnull));
char *sp_strdup(sp_arena *arena, const char *text) __attribute__((returns_nonnull));
char *sp_strndup(sp_arena *arena, const char *text, size_t length) __attribute__((returns_nonnull));
char *sp_format(sp_arena *arena, const char *format, ...) SP_PRINTF(2)
    __attribute__((returns_nonnull));

#define SP_NEW(arena, type, count) ((type *)sp_alloc((arena), (size_t)(count), sizeof(type)))

/* A growing array, empty when zeroed. SP_PUSH gives the new, zeroed element and may move the rest.
 */
#define SP_LIST(type)                                                                              \
    struct {                                                                                       \
        __typeof__(type) *items;                                                                   \
        int count, capacity;                                                                       \
    }
#define SP_PUSH(arena, list)                                                                       \
    ((list)->items = sp_list_grow((arena), (list)->items, (list)->count, &(list)->capacity,        \
                                  sizeof *(list)->items),                                          \
     &(list)->items[(list)->count++])
void *sp_list_grow(sp_arena *arena, void *items, int count, int *capacity, size_t size)
    __attribute__((returns_nonnull));

/* Runs `body`; if an allocation in it fails, returns false with SP_TOO_LARGE (the cap) or
 * SP_EXHAUSTED (the system). */
bool sp_guard(bool (*body)(void *context, sp_error *error), void *context, sp_error *error);

/* For tests: the Nth allocation from now, in any arena, fails. 0 turns that off.
 * Returns how many allocations the previous setting still had to go. */
int64_t sp_arena_fail_after(int64_t allocations);
