/* A JSON document as a tree in an arena, read piece by piece. Integers keep all 64 bits.
 * The readers take NULL and values of the wrong kind, so a path needs one check, at its end. */
#pragma once

#include "base/arena.h"
#include "base/bytes.h"

typedef enum sp_tree_kind {
    SP_TREE_NULL,
    SP_TREE_BOOL,
    SP_TREE_INT,
    SP_TREE_REAL,
    SP_TREE_STRING,
    SP_TREE_ARRAY,
    SP_TREE_OBJECT,
} sp_tree_kind;

typedef struct sp_tree {
    const char *key; /* "" outside an object */
    const struct sp_tree *next;
    sp_tree_kind kind;
    int count; /* of an array's or object's children */
    union {
        int64_t integer; /* also a bool's 0 or 1 */
        double real;
        const char *text;
        const struct sp_tree *first;
    };
} sp_tree;

typedef struct sp_tree_parser sp_tree_parser;

/* Strings go to an arena of their own, so that they can outlive the tree. Equal ones are shared. */
sp_tree_parser *sp_tree_parser_create(sp_arena *tree_arena, sp_arena *string_arena);
bool sp_tree_parser_feed(sp_tree_parser *parser, sp_bytes piece, sp_error *error);
/* NULL on failure. */
const sp_tree *sp_tree_parser_finish(sp_tree_parser *parser, sp_error *error);
/* All three at once. */
const sp_tree *sp_tree_parse(sp_arena *arena, sp_bytes text, sp_error *error);

/* NULL if there is none, or if it is null. */
const sp_tree *sp_tree_get(const sp_tree *object, const char *key);
/* NULL unless that member is a string. */
const char *sp_tree_text(const sp_tree *object, const char *key);
/* False, leaving `value` as it is, unless that member is an integer. */
bool sp_tree_int(const sp_tree *object, const char *key, int64_t *value);

static inline size_t sp_tree_count(const sp_tree *tree)
{
    return tree ? (size_t)tree->count : 0;
}

static inline const sp_tree *sp_tree_first(const sp_tree *tree)
{
    return tree && tree->count ? tree->first : NULL;
}

#define SP_TREE_EACH(child, tree)                                                                  \
    for (const sp_tree *(child) = sp_tree_first(tree); (child); (child) = (child)->next)
