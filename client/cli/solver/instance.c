#include "client/cli/solver/instance.h"

#include "base/checked.h"
#include "base/intern.h"
#include "base/json_writer.h"
#include "proto/message.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <yajl/yajl_parse.h>
#include <zlib.h>

enum { CHUNK_BYTES = 1 << 18, SAFE_DIGITS = 18, SHOWN_CHARACTERS = 40 };

/* Where in the document the parser is. The first five are lists of lists of integers. */
typedef enum place {
    INTERVALS,
    NODE_COSTS,
    USAGES,
    ENDS,
    EDGE_COSTS,
    LIMIT,
    PROBLEM,
    NODES,
    EDGES,
    ELSEWHERE,
} place;

static const struct {
    place parent;
    const char *key, *path;
} places[] = {
    [INTERVALS] = {NODES, "intervals", "nodes.intervals"},
    [NODE_COSTS] = {NODES, "costs", "nodes.costs"},
    [USAGES] = {NODES, "usages", "nodes.usages"},
    [ENDS] = {EDGES, "nodes", "edges.nodes"},
    [EDGE_COSTS] = {EDGES, "costs", "edges.costs"},
    [LIMIT] = {PROBLEM, "usage_limit", "usage_limit"},
    [PROBLEM] = {PROBLEM, "problem", "problem"},
    [NODES] = {PROBLEM, "nodes", "nodes"},
    [EDGES] = {PROBLEM, "edges", "edges"},
};

typedef SP_LIST(int64_t) integers;

typedef struct reader {
    sp_arena *arena;
    gzFile file;
    Shardplan__V1__Problem *problem;
    sp_error *error;
    bool refused;
    SP_LIST(place) objects; /* those that are open */
    place place;            /* of the value that is being read */
    int64_t depth;          /* of lists in that value, or of anything in one that is skipped */
    bool seen[ELSEWHERE];
    integers row;
    integers lists[LIMIT]; /* two values for each pair, or else a table for each row */
    sp_intern_table tables;
} reader;

static bool holds_pairs(place list)
{
    return list == INTERVALS || list == ENDS;
}

static int length_of(const reader *r, place list)
{
    return r->lists[list].count / (holds_pairs(list) ? 2 : 1);
}

/* Stops the parser. */
static int refuse(reader *r, const char *problem)
{
    r->refused = true;
    if (r->depth && r->place < LIMIT)
        return sp_fail(r->error, SP_INVALID, "%s[%d] %s", places[r->place].path,
                       length_of(r, r->place), problem);
    return sp_fail(r->error, SP_INVALID, "%s %s", places[r->place].path, problem);
}

static int on_unexpected(void *context)
{
    reader *r = context;
    if (r->place == ELSEWHERE)
        return true;
    return refuse(r, r->place > LIMIT    ? "must be an object"
                     : r->place == LIMIT ? "must be an integer"
                     : r->depth          ? "must be a list of integers"
                                         : "must be a list of lists");
}

static int on_null(void *context)
{
    const reader *r = context;
    return !r->depth || on_unexpected(context);
}

static int on_boolean(void *context, int value)
{
    (void)value;
    return on_unexpected(context);
}

static int on_string(void *context, const unsigned char *text, size_t length)
{
    (void)text;
    (void)length;
    return on_unexpected(context);
}

/* Also takes 15.0 and 1e18. Values beyond 64 bits become the nearest that fits. */
static bool parse_integer(const char *text, size_t length, int64_t *value)
{
    size_t digits = 0;
    for (*value = 0;
         digits < length && digits < SAFE_DIGITS && (unsigned)(text[digits] - '0') < 10;)
        *value = 10 * *value + (text[digits++] - '0');
    if (digits == length)
        return true;
    char copy[400] = {0}, *end;
    if (length >= sizeof copy)
        return false;
    *value = strtoll(memcpy(copy, text, length), &end, 10);
    if (!*end)
        return true;
    const double real = strtod(copy, NULL);
    *value = real >= 0x1p63 ? INT64_MAX : real <= -0x1p63 ? INT64_MIN : (int64_t)real;
    return real == floor(real);
}

static int on_number(void *context, const char *text, size_t length)
{
    reader *r = context;
    if (r->place != LIMIT && (r->place > LIMIT || r->depth != 2))
        return on_unexpected(context);
    int64_t value;
    const bool whole = parse_integer(text, length, &value);
    if (!whole || (value < 0 && r->place != INTERVALS))
        return refuse(r, sp_format(r->arena, "holds %.*s, which is %s",
                                   (int)sp_min((int64_t)length, SHOWN_CHARACTERS), text,
                                   whole ? "negative" : "not an integer"));
    if (r->place == LIMIT) {
        r->problem->limit_case = SHARDPLAN__V1__PROBLEM__LIMIT_USAGE_LIMIT;
        r->problem->usage_limit = value;
    } else if (r->row.count < r->row.capacity) {
        r->row.items[r->row.count++] = value;
    } else {
        *SP_PUSH(r->arena, &r->row) = value;
    }
    return true;
}

static int on_list(void *context)
{
    reader *r = context;
    if (r->place != ELSEWHERE && (r->place >= LIMIT || r->depth == 2))
        return on_unexpected(context);
    r->depth++;
    r->row.count = 0;
    return true;
}

static int on_list_end(void *context)
{
    reader *r = context;
    if (r->place != ELSEWHERE && r->depth == 2) {
        integers *list = &r->lists[r->place];
        if (holds_pairs(r->place) && r->row.count != 2)
            return refuse(r, "must have two values");
        for (int i = 0; i < 2 && holds_pairs(r->place); i++)
            *SP_PUSH(r->arena, list) = r->row.items[i];
        if (!holds_pairs(r->place))
            *SP_PUSH(r->arena, list) =
                sp_intern(&r->tables, r->row.items, (size_t)r->row.count * sizeof(int64_t), NULL);
    }
    r->depth--;
    return true;
}

static int on_object(void *context)
{
    reader *r = context;
    if (r->place <= LIMIT)
        return on_unexpected(context);
    if (r->place == ELSEWHERE)
        r->depth++;
    else
        *SP_PUSH(r->arena, &r->objects) = r->place;
    return true;
}

static int on_object_end(void *context)
{
    reader *r = context;
    if (r->depth)
        r->depth--;
    else
        r->objects.count--;
    return true;
}

static int on_key(void *context, const unsigned char *key, size_t length)
{
    reader *r = context;
    if (r->depth)
        return true;
    const place parent = r->objects.items[r->objects.count - 1];
    for (r->place = 0; r->place < ELSEWHERE; r->place++)
        if (places[r->place].parent == parent && strlen(places[r->place].key) == length &&
            memcmp(places[r->place].key, key, length) == 0) {
            if (r->seen[r->place])
                return refuse(r, "is given twice");
            r->seen[r->place] = true;
            break;
        }
    return true;
}

static bool parse_failed(const reader *r, yajl_handle parser, int64_t offset, sp_error *error)
{
    if (r->refused)
        return false;
    char *reason = (char *)yajl_get_error(parser, 0, NULL, 0);
    return sp_fail(error, SP_INVALID, "not JSON at byte %lld: %.*s", (long long)offset,
                   (int)strcspn(reason, "\n"), reason);
}

static bool parse_file(void *context, sp_error *error)
{
    static const yajl_callbacks callbacks = {on_null,       on_boolean, NULL,       NULL,
                                             on_number,     on_string,  on_object,  on_key,
                                             on_object_end, on_list,    on_list_end};
    reader *r = context;
    yajl_alloc_funcs allocator = sp_json_allocator(r->arena);
    yajl_handle parser = yajl_alloc(&callbacks, &allocator, r);
    unsigned char *chunk = SP_NEW(r->arena, unsigned char, CHUNK_BYTES);
    int64_t offset = 0;
    for (int length; (length = gzread(r->file, chunk, CHUNK_BYTES)) > 0; offset += length) {
        const int mark = !offset && length >= 3 && memcmp(chunk, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
        if (yajl_parse(parser, chunk + mark, (size_t)(length - mark)) != yajl_status_ok)
            return parse_failed(r, parser, offset + mark + (int64_t)yajl_get_bytes_consumed(parser),
                                error);
    }
    int code;
    gzerror(r->file, &code);
    if (code != Z_OK)
        return sp_fail(error, SP_INVALID, "%s",
                       code == Z_ERRNO ? strerror(errno) : "the gzip data is damaged or cut off");
    return yajl_complete_parse(parser) == yajl_status_ok || parse_failed(r, parser, offset, error);
}

static bool check_lengths(const reader *r, sp_error *error)
{
    if (!r->seen[NODE_COSTS])
        return sp_fail(error, SP_INVALID,
                       "problem.nodes.costs is missing: this is no IOPDDL instance");
    const bool has_memory =
        length_of(r, INTERVALS) || length_of(r, USAGES) || r->problem->limit_case;
    const place pairs[][2] = {{ENDS, EDGE_COSTS}, {NODE_COSTS, INTERVALS}, {NODE_COSTS, USAGES}};
    for (int p = 0; p < (has_memory ? SP_COUNT_OF(pairs) : 1); p++)
        if (length_of(r, pairs[p][0]) != length_of(r, pairs[p][1]))
            return sp_fail(error, SP_INVALID, "%s has %d entries, but %s has %d",
                           places[pairs[p][0]].path, length_of(r, pairs[p][0]),
                           places[pairs[p][1]].path, length_of(r, pairs[p][1]));
    for (int i = 0; i < r->lists[ENDS].count; i++)
        if (r->lists[ENDS].items[i] >= length_of(r, NODE_COSTS))
            return sp_fail(error, SP_INVALID,
                           "edges.nodes[%d] names node %lld, but there are %d nodes", i / 2,
                           (long long)r->lists[ENDS].items[i], length_of(r, NODE_COSTS));
    return true;
}

static void fill_problem(const reader *r)
{
    Shardplan__V1__Problem *problem = r->problem;
    problem->n_tables = (size_t)r->tables.keys.count;
    problem->tables =
        sp_messages_new(r->arena, &shardplan__v1__problem_table__descriptor, problem->n_tables);
    for (size_t t = 0; t < problem->n_tables; t++) {
        problem->tables[t]->n_values = r->tables.keys.items[t].length / sizeof(int64_t);
        problem->tables[t]->values = (int64_t *)r->tables.keys.items[t].bytes;
    }
    problem->n_node_costs = (size_t)length_of(r, NODE_COSTS);
    problem->node_costs = SP_NEW(r->arena, uint32_t, problem->n_node_costs);
    for (size_t i = 0; i < problem->n_node_costs; i++)
        problem->node_costs[i] = (uint32_t)r->lists[NODE_COSTS].items[i];
    problem->n_edges = (size_t)length_of(r, ENDS);
    problem->edges =
        sp_messages_new(r->arena, &shardplan__v1__problem_edge__descriptor, problem->n_edges);
    for (size_t e = 0; e < problem->n_edges; e++) {
        problem->edges[e]->from_node = (uint32_t)r->lists[ENDS].items[2 * e];
        problem->edges[e]->to_node = (uint32_t)r->lists[ENDS].items[2 * e + 1];
        problem->edges[e]->costs = (uint32_t)r->lists[EDGE_COSTS].items[e];
    }
    problem->n_holds = (size_t)length_of(r, USAGES);
    problem->holds =
        sp_messages_new(r->arena, &shardplan__v1__problem_hold__descriptor, problem->n_holds);
    for (size_t h = 0; h < problem->n_holds; h++) {
        problem->holds[h]->node = (uint32_t)h;
        problem->holds[h]->start = r->lists[INTERVALS].items[2 * h];
        problem->holds[h]->end = r->lists[INTERVALS].items[2 * h + 1];
        problem->holds[h]->usages = (uint32_t)r->lists[USAGES].items[h];
    }
}

Shardplan__V1__Problem *sp_instance_read(sp_arena *arena, const char *path, sp_error *error)
{
    reader r = {arena, .problem = sp_message_new(arena, &shardplan__v1__problem__descriptor),
                .error = error, .place = PROBLEM, .tables = {arena}};
    r.file = strcmp(path, "-") == 0 ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path, "rb");
    if (!r.file) {
        sp_error_set(error, SP_INVALID, "%s: %s", path, strerror(errno));
        return NULL;
    }
    const bool parsed = sp_guard(parse_file, &r, error);
    gzclose(r.file);
    if (!parsed || !check_lengths(&r, error)) {
        sp_error_prefix(error, "%s", path);
        return NULL;
    }
    fill_problem(&r);
    return r.problem;
}
