#include "client/lib/graph/json_tree.h"

#include "base/checked.h"
#include "base/intern.h"
#include "base/json_writer.h"
#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>
#include <yajl/yajl_parse.h>

/* An export takes about 100 values a node. */
enum { MAX_DEPTH = 256, MAX_VALUES = 64 << 20, VALUES_A_BLOCK = 512 };

struct sp_tree_parser {
    sp_arena *arena;
    yajl_alloc_funcs allocator;
    yajl_handle yajl;
    sp_intern_table strings;
    const char *key, *problem;
    sp_tree *block, document;
    int value_count, depth;
    struct {
        sp_tree *parent;
        const sp_tree **end;
    } open[MAX_DEPTH];
};

static int refuse(sp_tree_parser *parser, const char *problem)
{
    parser->problem = problem;
    return 0;
}

static sp_tree *add(sp_tree_parser *parser, sp_tree_kind kind)
{
    if (parser->value_count % VALUES_A_BLOCK == 0)
        parser->block = SP_NEW(parser->arena, sp_tree, VALUES_A_BLOCK);
    sp_tree *tree = &parser->block[parser->value_count++ % VALUES_A_BLOCK];
    tree->kind = kind;
    tree->key = parser->key;
    parser->key = "";
    parser->open[parser->depth].parent->count++;
    *parser->open[parser->depth].end = tree;
    parser->open[parser->depth].end = &tree->next;
    return tree;
}

static int on_null(void *parser)
{
    add(parser, SP_TREE_NULL);
    return 1;
}

static int on_bool(void *parser, int value)
{
    add(parser, SP_TREE_BOOL)->integer = value != 0;
    return 1;
}

static bool read_integer(const char *text, size_t length, int64_t *value)
{
    const int sign = *text == '-' ? -1 : 1;
    *value = 0;
    for (size_t i = sign < 0; i < length; i++)
        if (text[i] < '0' || text[i] > '9' || !sp_checked_mul(*value, 10, value) ||
            !sp_checked_add(*value, (int64_t)sign * (text[i] - '0'), value))
            return false;
    return true;
}

static int on_number(void *context, const char *text, size_t length)
{
    sp_tree_parser *parser = context;
    sp_tree *tree = add(parser, SP_TREE_INT);
    if (!read_integer(text, length, &tree->integer)) {
        tree->kind = SP_TREE_REAL;
        tree->real = strtod(sp_strndup(parser->arena, text, length), NULL);
    }
    return 1;
}

static int keep_string(sp_tree_parser *parser, const unsigned char *text, size_t length,
                       const char **kept)
{
    bool added;
    const int number = sp_intern(&parser->strings, text, length, &added);
    *kept = parser->strings.keys.items[number].bytes;
    return !added || sp_utf8_is_valid(text, length) ||
           refuse(parser, "a string is not UTF-8 text without NULs");
}

static int on_string(void *parser, const unsigned char *text, size_t length)
{
    return keep_string(parser, text, length, &add(parser, SP_TREE_STRING)->text);
}

static int on_key(void *context, const unsigned char *text, size_t length)
{
    sp_tree_parser *parser = context;
    return keep_string(parser, text, length, &parser->key);
}

static int begin(sp_tree_parser *parser, sp_tree_kind kind)
{
    sp_tree *tree = add(parser, kind);
    if (++parser->depth == MAX_DEPTH)
        return refuse(parser, "it nests too deeply");
    parser->open[parser->depth].parent = tree;
    parser->open[parser->depth].end = &tree->first;
    return 1;
}

static int on_object(void *parser)
{
    return begin(parser, SP_TREE_OBJECT);
}

static int on_array(void *parser)
{
    return begin(parser, SP_TREE_ARRAY);
}

static int on_end(void *parser)
{
    ((sp_tree_parser *)parser)->depth--;
    return 1;
}

sp_tree_parser *sp_tree_parser_create(sp_arena *tree_arena, sp_arena *string_arena)
{
    static const yajl_callbacks callbacks = {on_null,   on_bool,   NULL,      NULL,
                                             on_number, on_string, on_object, on_key,
                                             on_end,    on_array,  on_end};
    sp_tree_parser *parser = SP_NEW(tree_arena, sp_tree_parser, 1);
    parser->arena = tree_arena;
    parser->strings.arena = string_arena;
    parser->key = "";
    parser->open[0].parent = &parser->document;
    parser->open[0].end = &parser->document.first;
    parser->allocator = sp_json_allocator(tree_arena);
    parser->yajl = yajl_alloc(&callbacks, &parser->allocator, parser);
    yajl_config(parser->yajl, yajl_dont_validate_strings, 1); /* we do, once for equal ones */
    return parser;
}

static bool fail_to_parse(sp_tree_parser *parser, sp_error *error)
{
    const char *problem = parser->problem;
    if (!problem)
        problem = (const char *)yajl_get_error(parser->yajl, 0, NULL, 0);
    return sp_fail(error, SP_INVALID, "bad JSON: %.*s", (int)strcspn(problem, "\n"), problem);
}

bool sp_tree_parser_feed(sp_tree_parser *parser, sp_bytes piece, sp_error *error)
{
    if (yajl_parse(parser->yajl, piece.data, piece.length) != yajl_status_ok)
        return fail_to_parse(parser, error);
    return parser->value_count <= MAX_VALUES ||
           sp_fail(error, SP_TOO_LARGE, "it holds more than %d values", MAX_VALUES);
}

const sp_tree *sp_tree_parser_finish(sp_tree_parser *parser, sp_error *error)
{
    if (yajl_complete_parse(parser->yajl) == yajl_status_ok)
        return parser->document.first;
    fail_to_parse(parser, error);
    return NULL;
}

const sp_tree *sp_tree_parse(sp_arena *arena, sp_bytes text, sp_error *error)
{
    sp_tree_parser *parser = sp_tree_parser_create(arena, arena);
    return sp_tree_parser_feed(parser, text, error) ? sp_tree_parser_finish(parser, error) : NULL;
}

const sp_tree *sp_tree_get(const sp_tree *object, const char *key)
{
    SP_TREE_EACH (member, object)
        if (*member->key == *key && strcmp(member->key, key) == 0)
            return member->kind == SP_TREE_NULL ? NULL : member;
    return NULL;
}

const char *sp_tree_text(const sp_tree *object, const char *key)
{
    const sp_tree *member = sp_tree_get(object, key);
    return member && member->kind == SP_TREE_STRING ? member->text : NULL;
}

bool sp_tree_int(const sp_tree *object, const char *key, int64_t *value)
{
    const sp_tree *member = sp_tree_get(object, key);
    if (!member || member->kind != SP_TREE_INT)
        return false;
    *value = member->integer;
    return true;
}
