#include "base/arena.h"

#include <limits.h>
#include <sanitizer/asan_interface.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_BLOCK = 16 << 10, LARGEST_BLOCK = 1 << 20, WIDE_ALIGN = 64, WIDE_FROM = 256 };

#ifdef __SANITIZE_ADDRESS__
enum { RED_ZONE = 16 };
#else
enum { RED_ZONE = 0 };
#endif

typedef struct block {
    struct block *next;
    size_t size; /* with this header */
} block;

struct sp_arena {
    sp_arena *root, *parent, *first_child, *next_sibling;
    block *blocks, *open;
    char *next, *end; /* the free, zeroed part of the open block */
    size_t cap;
    atomic_size_t held, peak;
};

typedef struct guard {
    jmp_buf unwind;
    struct guard *outer;
    sp_error *error;
} guard;

static _Thread_local guard *innermost;
static _Thread_local size_t cap_reached;
static atomic_int_fast64_t allocations_to_failure;

int64_t sp_arena_fail_after(int64_t allocations)
{
    return atomic_exchange(&allocations_to_failure, allocations);
}

static bool failure_is_due(void)
{
    return atomic_load_explicit(&allocations_to_failure, memory_order_relaxed) > 0 &&
           atomic_fetch_sub(&allocations_to_failure, 1) == 1;
}

bool sp_guard(bool (*body)(void *context, sp_error *error), void *context, sp_error *error)
{
    guard here = {.outer = innermost, .error = error};
    innermost = &here;
    if (setjmp(here.unwind)) {
        innermost = here.outer;
        return false;
    }
    const bool done = body(context, error);
    innermost = here.outer;
    return done;
}

static _Noreturn void unwind(void)
{
    if (!innermost) {
        fputs("shardplan: out of memory\n", stderr);
        abort();
    }
    if (cap_reached)
        sp_error_set(innermost->error, SP_TOO_LARGE,
                     "the request needs more than its limit of %zu MiB of memory; "
                     "send a smaller one or raise the limit",
                     cap_reached >> 20);
    else
        sp_error_set(innermost->error, SP_EXHAUSTED, "out of memory");
    longjmp(innermost->unwind, 1);
}

sp_arena *sp_arena_create(size_t cap)
{
    cap_reached = 0;
    sp_arena *arena = failure_is_due() ? NULL : calloc(1, sizeof *arena);
    if (arena) {
        arena->root = arena;
        arena->cap = cap;
    }
    return arena;
}

sp_arena *sp_arena_child(sp_arena *parent)
{
    sp_arena *child = sp_arena_create(0);
    if (!child)
        unwind();
    child->root = parent->root;
    child->parent = parent;
    child->next_sibling = parent->first_child;
    parent->first_child = child;
    return child;
}

static void free_contents(sp_arena *arena, const block *kept)
{
    for (sp_arena *child = arena->first_child, *next; child; child = next) {
        next = child->next_sibling;
        free_contents(child, NULL);
        free(child);
    }
    arena->first_child = NULL;
    for (block *each = arena->blocks, *next; each; each = next) {
        next = each->next;
        if (each == kept)
            continue;
        atomic_fetch_sub(&arena->root->held, each->size);
        free(each);
    }
}

void sp_arena_destroy(sp_arena *arena)
{
    if (!arena)
        return;
    free_contents(arena, NULL);
    if (arena->parent) {
        sp_arena **link = &arena->parent->first_child;
        while (*link != arena)
            link = &(*link)->next_sibling;
        *link = arena->next_sibling;
    }
    free(arena);
}

void sp_arena_reset(sp_arena *arena)
{
    free_contents(arena, arena->open);
    arena->blocks = arena->open;
    if (!arena->open)
        return;
    char *start = (char *)(arena->open + 1);
    const size_t used = (size_t)(arena->next - start);
    ASAN_UNPOISON_MEMORY_REGION(start, used);
    memset(start, 0, used);
    ASAN_POISON_MEMORY_REGION(start, used);
    arena->open->next = NULL;
    arena->next = start;
}

size_t sp_arena_peak(const sp_arena *arena)
{
    return atomic_load(&arena->root->peak);
}

static block *add_block(sp_arena *arena, size_t size, bool zeroed)
{
    sp_arena *root = arena->root;
    const size_t held = atomic_fetch_add(&root->held, size) + size;
    cap_reached = root->cap && held > root->cap ? root->cap : 0;
    block *added = cap_reached ? NULL : zeroed ? calloc(1, size) : malloc(size);
    if (!added) {
        atomic_fetch_sub(&root->held, size);
        return NULL;
    }
    size_t peak = atomic_load(&root->peak);
    while (peak < held && !atomic_compare_exchange_weak(&root->peak, &peak, held)) {
    }
    *added = (block){.next = arena->blocks, .size = size};
    arena->blocks = added;
    ASAN_POISON_MEMORY_REGION(added + 1, size - sizeof *added);
    return added;
}

static char *aligned(char *address, size_t alignment)
{
    return address + (-(uintptr_t)address & (alignment - 1));
}

/* Large allocations get a block of their own, so the open block's rest is not wasted. */
static char *take_from_new_block(sp_arena *arena, size_t bytes, size_t alignment, bool zeroed)
{
    size_t size = arena->open ? 2 * arena->open->size : FIRST_BLOCK;
    size = size > LARGEST_BLOCK ? LARGEST_BLOCK : size;
    const size_t needed = sizeof(block) + alignment + bytes;
    const bool alone = needed > size / 4;
    block *added = add_block(arena, alone ? needed : size, zeroed || !alone);
    if (!added)
        return NULL;
    char *taken = aligned((char *)(added + 1), alignment);
    if (!alone) {
        arena->open = added;
        arena->next = taken + bytes;
        arena->end = (char *)added + size;
    }
    return taken;
}

static void *take(sp_arena *arena, size_t count, size_t size, bool zeroed)
{
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 4) {
        cap_reached = arena->root->cap;
        return NULL;
    }
    if (failure_is_due()) {
        cap_reached = 0;
        return NULL;
    }
    const size_t alignment = bytes >= WIDE_FROM ? WIDE_ALIGN : 16;
    char *taken;
    if (arena->open && bytes + RED_ZONE + alignment <= (size_t)(arena->end - arena->next)) {
        taken = aligned(arena->next, alignment);
        arena->next = taken + bytes + RED_ZONE;
    } else if (!(taken = take_from_new_block(arena, bytes + RED_ZONE, alignment, zeroed))) {
        return NULL;
    }
    ASAN_UNPOISON_MEMORY_REGION(taken, bytes);
    return taken;
}

void *sp_try_alloc(sp_arena *arena, size_t count, size_t size)
{
    return take(arena, count, size, true);
}

void *sp_reserve(sp_arena *arena, size_t count, size_t size)
{
    void *taken = take(arena, count, size, false);
    if (!taken)
        unwind();
    return taken;
}

void *sp_alloc(sp_arena *arena, size_t count, size_t size)
{
    void *taken = sp_try_alloc(arena, count, size);
    if (!taken)
        unwind();
    return taken;
}

void *sp_copy(sp_arena *arena, const void *items, size_t count, size_t size)
{
    void *copy = sp_reserve(arena, count, size);
    return count ? memcpy(copy, items, count * size) : copy;
}

char *sp_strndup(sp_arena *arena, const char *text, size_t length)
{
    char *copy = sp_alloc(arena, length + 1, 1);
    return length ? memcpy(copy, text, length) : copy;
}

char *sp_strdup(sp_arena *arena, const char *text)
{
    return sp_strndup(arena, text, strlen(text));
}

char *sp_format(sp_arena *arena, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    const size_t length = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *text = sp_alloc(arena, length + 1, 1);
    va_start(args, format);
    vsnprintf(text, length + 1, format, args);
    va_end(args);
    return text;
}

void *sp_list_grow(sp_arena *arena, void *items, int count, int *capacity, size_t size)
{
    if (items && count < *capacity) {
        memset((char *)items + (size_t)count * size, 0, size);
        return items;
    }
    if (count > INT_MAX / 2) {
        cap_reached = arena->root->cap;
        unwind();
    }
    const int grown = count ? 2 * count : 4;
    void *moved = sp_alloc(arena, (size_t)grown, size);
    *capacity = grown;
    return items ? memcpy(moved, items, (size_t)count * size) : moved;
}
