#include "client/cli/planner/plan_file.h"

#include "client/cli/planner/report.h"
#include "proto/plan_check.h"

#include <string.h>
#include <yajl/yajl_parse.h>
#include <yajl/yajl_tree.h>

enum { DEEPEST_NESTING = 32, LARGEST_FILE = 1 << 30 };

bool sp_plan_file_write(sp_arena *arena, const char *path, const sp_plan_response *response,
                        sp_error *error)
{
    sp_json *json = sp_json_create(arena, false);
    sp_json_begin_object(json, NULL);
    sp_json_plan_keys(json, response);
    sp_json_message(json, "plan", response->plan, SP_OMIT_DEFAULTS);
    sp_json_end_object(json);
    const char *text = sp_json_text(json);
    return sp_file_write(path, (sp_bytes){text, strlen(text)}, error);
}

/* Finds two of the top object's members. */
typedef struct scanner {
    sp_arena *arena;
    yajl_handle parser;
    int depth;
    enum { IN_OTHER, IN_PLAN, IN_KEY } member;
    size_t plan_start, plan_end;
    char *key;
} scanner;

static int on_member(void *context, const unsigned char *name, size_t length)
{
    scanner *s = context;
    if (s->depth == 1)
        s->member = length == 4 && memcmp(name, "plan", 4) == 0  ? IN_PLAN
                    : length == 3 && memcmp(name, "key", 3) == 0 ? IN_KEY
                                                                 : IN_OTHER;
    return true;
}

static int on_string(void *context, const unsigned char *text, size_t length)
{
    scanner *s = context;
    if (s->depth == 1 && s->member == IN_KEY)
        s->key = sp_strndup(s->arena, (const char *)text, length);
    return true;
}

static int on_number(void *context, const char *text, size_t length)
{
    (void)context, (void)text, (void)length;
    return true;
}

static int on_open(void *context)
{
    scanner *s = context;
    if (s->depth++ == 1 && s->member == IN_PLAN)
        s->plan_start = yajl_get_bytes_consumed(s->parser) - 1;
    return s->depth <= DEEPEST_NESTING;
}

static int on_close(void *context)
{
    scanner *s = context;
    if (--s->depth == 1 && s->member == IN_PLAN)
        s->plan_end = yajl_get_bytes_consumed(s->parser);
    return true;
}

static bool scan(scanner *s, sp_bytes text)
{
    static const yajl_callbacks callbacks = {.yajl_number = on_number,
                                             .yajl_string = on_string,
                                             .yajl_start_map = on_open,
                                             .yajl_map_key = on_member,
                                             .yajl_end_map = on_close,
                                             .yajl_start_array = on_open,
                                             .yajl_end_array = on_close};
    yajl_alloc_funcs allocator = sp_json_allocator(s->arena);
    s->parser = yajl_alloc(&callbacks, &allocator, s);
    return yajl_parse(s->parser, text.data, text.length) == yajl_status_ok &&
           yajl_complete_parse(s->parser) == yajl_status_ok;
}

static bool read_plan(sp_cli *cli, sp_bytes text, sp_plan_message **plan, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    scanner s = {arena};
    if (!scan(&s, text))
        return sp_fail(error, SP_INVALID,
                       "it is not a whole JSON file; write a plan with `shardplan plan -o`");
    if (s.plan_end) {
        const sp_bytes part = {(const char *)text.data + s.plan_start, s.plan_end - s.plan_start};
        *plan = sp_message_from_json(arena, &shardplan__v1__plan__descriptor, part, error);
        if (!*plan)
            return false;
    } else if (s.key) {
        Shardplan__V1__GetPlanRequest request = SHARDPLAN__V1__GET_PLAN_REQUEST__INIT;
        request.max_format_version = SP_NEWEST_PLAN_FORMAT;
        request.key = s.key;
        const sp_plan_response *cached =
            sp_cli_call(cli, "/shardplan.v1.Planner/GetPlan", &request,
                        &shardplan__v1__plan_response__descriptor, error);
        if (!cached)
            return sp_fail_in(error, "it holds only a summary (`plan -o` writes the whole plan)");
        *plan = cached->plan;
    }
    return sp_plan_check_indices(*plan, error) &&
           ((*plan)->names || sp_fail(error, SP_INVALID, "the plan lacks its names; plan again"));
}

bool sp_plan_file_read(sp_cli *cli, const char *path, sp_plan_file *file, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_bytes text;
    if (!sp_file_read(arena, path, LARGEST_FILE, &text, error))
        return false;
    text = sp_utf8_from_file(arena, text);
    *file = (sp_plan_file){SHARDPLAN__V1__PLAN_RESPONSE__INIT,
                           sp_strndup(arena, text.data, text.length)};
    return read_plan(cli, text, &file->response.plan, error) || sp_fail_in(error, "%s", path);
}

/* `hint` is where the member is if nobody has reordered them. */
static yajl_val member_of(yajl_val object, const char *name, size_t hint)
{
    for (size_t i = 0; i < object->u.object.len; i++) {
        const size_t at = (hint + i) % object->u.object.len;
        if (strcmp(object->u.object.keys[at], name) == 0)
            return object->u.object.values[at];
    }
    return NULL;
}

/* On a difference, the error holds the path to it. */
static bool same_value(yajl_val expected, yajl_val found, sp_error *error)
{
    bool same = found && found->type == expected->type;
    if (same && YAJL_IS_OBJECT(expected)) {
        for (size_t i = 0; i < expected->u.object.len; i++) {
            const char *name = expected->u.object.keys[i];
            if (!same_value(expected->u.object.values[i], member_of(found, name, i), error))
                return sp_fail_in(error, "%s", name);
        }
        same = found->u.object.len == expected->u.object.len;
    } else if (same && YAJL_IS_ARRAY(expected)) {
        same = found->u.array.len == expected->u.array.len;
        for (size_t i = 0; same && i < expected->u.array.len; i++)
            if (!same_value(expected->u.array.values[i], found->u.array.values[i], error))
                return sp_fail_in(error, "entry %zu", i);
    } else if (same && YAJL_IS_STRING(expected)) {
        same = strcmp(found->u.string, expected->u.string) == 0;
    } else if (same && YAJL_IS_NUMBER(expected)) {
        same = found->u.number.d == expected->u.number.d;
    }
    return same || sp_fail(error, SP_INVALID,
                           "this is not what the plan itself says. To change a layout, plan again "
                           "with --pin");
}

bool sp_plan_file_agrees(sp_arena *arena, const sp_plan_file *file, sp_error *error)
{
    static const char *const keys[] = {
        "mesh",       "tensors",      "parameters",         "fallbacks", "redistributions",
        "peak_bytes", "step_seconds", "lower_bound_seconds"};
    sp_json *json = sp_json_create(arena, false);
    sp_json_begin_object(json, NULL);
    sp_json_plan_keys(json, &file->response);
    sp_json_end_object(json);
    yajl_val expected = yajl_tree_parse(sp_json_text(json), NULL, 0);
    yajl_val found = yajl_tree_parse(file->text, NULL, 0);
    bool agrees = (YAJL_IS_OBJECT(expected) && YAJL_IS_OBJECT(found)) ||
                  sp_fail(error, SP_INVALID, "it is not a JSON object");
    for (size_t k = 0; agrees && k < sizeof keys / sizeof *keys; k++)
        agrees = same_value(member_of(expected, keys[k], 0), member_of(found, keys[k], 0), error) ||
                 sp_fail_in(error, "%s", keys[k]);
    yajl_tree_free(expected);
    yajl_tree_free(found);
    return agrees;
}
