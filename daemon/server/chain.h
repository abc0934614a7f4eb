/* Doubly linked rings whose links lie inside their members. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Both a ring's head and a member's link. Zeroed, it is an empty ring, or in none. */
typedef struct sp_chain {
    struct sp_chain *next, *previous;
} sp_chain;

#define SP_MEMBER(link, type, field) ((type *)(void *)((char *)(link)-offsetof(type, field)))

/* For a link: whether it is in no ring. */
static inline bool sp_chain_is_empty(const sp_chain *chain)
{
    return !chain->next || chain->next == chain;
}

/* NULL past the last member. `sp_chain_after(ring, ring)` is the first. */
static inline sp_chain *sp_chain_after(const sp_chain *ring, const sp_chain *link)
{
    return link->next == ring ? NULL : link->next;
}

static inline sp_chain *sp_chain_first(const sp_chain *ring)
{
    return sp_chain_after(ring, ring);
}

static inline void sp_chain_append(sp_chain *ring, sp_chain *link)
{
    sp_chain *last = ring->previous ? ring->previous : ring;
    *link = (sp_chain){ring, last};
    last->next = ring->previous = link;
}

/* Does nothing to a link that is in no ring. */
static inline void sp_chain_remove(sp_chain *link)
{
    if (!link->next)
        return;
    link->next->previous = link->previous;
    link->previous->next = link->next;
    *link = (sp_chain){0};
}

/* Removes and returns the first member, or NULL. */
static inline sp_chain *sp_chain_take(sp_chain *ring)
{
    sp_chain *first = sp_chain_first(ring);
    if (first) {
        ring->next = first->next;
        first->next->previous = ring;
        *first = (sp_chain){0};
    }
    return first;
}

/* The body must not remove `link`. */
#define SP_FOR_EACH(link, ring)                                                                    \
    for (sp_chain * (link) = sp_chain_first(ring); (link); (link) = sp_chain_after((ring), (link)))
