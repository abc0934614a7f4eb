#include "client/cli/reshard/layouts.h"

#include "base/intern.h"
#include "base/suggest.h"
#include "base/text.h"
#include "client/lib/graph/json_tree.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

typedef Shardplan__V1__ReshardRequest reshard_request;
typedef Shardplan__V1__StoredTensor stored_tensor;

enum { MAX_PLAN_BYTES = 1 << 30 };

/* The tensors that a warning is about. */
typedef struct left_whole {
    size_t count;
    const char *first;
} left_whole;

static void leave_whole(left_whole *left, const stored_tensor *tensor)
{
    left->first = left->count++ ? left->first : tensor->name;
}

static void warn_left_whole(sp_cli *cli, const left_whole *left, const char *reason)
{
    if (left->count == 1)
        sp_cli_warn(cli, "'%s' stays whole: %s it", left->first, reason);
    else if (left->count)
        sp_cli_warn(cli, "'%s' and %zu more stay whole: %s them", left->first, left->count - 1,
                    reason);
}

/* The daemon parses the layout; this only counts its letters. */
static size_t layout_dimensions(const char *layout)
{
    size_t count = 0;
    for (const char *at = layout; *at && *at != 'p' && *at != 'P'; at++)
        count += strchr("RSrs", *at) != NULL;
    return count;
}

/* As the daemon spells it. */
static char *tidy_layout(sp_arena *arena, const char *typed)
{
    char *layout = sp_strdup(arena, sp_printable(arena, sp_trimmed(arena, typed)));
    for (char *at = layout; *at && *at != '+'; at++)
        *at = *at == 'r' ? 'R' : *at == 's' ? 'S' : *at;
    return layout;
}

static bool matches(const char *glob, const stored_tensor *tensor)
{
    return strcmp(glob, tensor->name) == 0 || fnmatch(glob, tensor->name, 0) == 0;
}

/* Marks in `matched` the tensors whose names match, whether the layout suits them or not. */
static bool apply_glob(sp_arena *arena, const char *option, reshard_request *request, bool *matched,
                       sp_error *error)
{
    const char *equals = strrchr(option, '=');
    const char *glob = sp_trimmed(arena, sp_strndup(arena, option, (size_t)(equals - option)));
    char *layout = tidy_layout(arena, equals + 1);
    const stored_tensor *unsuited = NULL;
    bool applied = false;
    for (size_t index = 0; index < request->n_tensors; index++) {
        stored_tensor *tensor = request->tensors[index];
        if (!matches(glob, tensor))
            continue;
        matched[index] = true;
        if (tensor->n_shape == layout_dimensions(layout)) {
            tensor->layout = layout;
            applied = true;
        } else if (!unsuited) {
            unsuited = tensor;
        }
    }
    if (applied)
        return true;
    if (unsuited)
        return sp_fail(error, SP_INVALID,
                       "tensor '%s' has %zu dimension%s; write one R or S for each, as in S0R",
                       unsuited->name, unsuited->n_shape, unsuited->n_shape == 1 ? "" : "s");
    sp_suggestion nearest = {glob};
    for (size_t index = 0; index < request->n_tensors; index++)
        sp_suggestion_offer(&nearest, request->tensors[index]->name);
    return sp_fail(error, SP_INVALID, "it matches no tensor%s",
                   nearest.nearest ? sp_suggestion_text(arena, &nearest)
                                   : sp_format(arena, "; the checkpoint has names such as '%s'",
                                               request->tensors[0]->name));
}

static bool apply_globs(sp_cli *cli, reshard_request *request, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    bool *matched = SP_NEW(arena, bool, request->n_tensors);
    size_t count;
    char **options = sp_cli_values(cli, "layout", &count);
    for (size_t index = 0; index < count; index++) {
        if (!strchr(options[index], '='))
            return sp_cli_misused(cli, error, "--layout '%s': write GLOB=LAYOUT, as in '*=S0R'",
                                  options[index]);
        if (!apply_glob(arena, options[index], request, matched, error))
            return sp_fail_in(error, "--layout '%s'", options[index]);
    }
    left_whole left = {0};
    for (size_t index = 0; index < request->n_tensors; index++)
        if (matched[index] && !request->tensors[index]->layout && request->tensors[index]->n_shape)
            leave_whole(&left, request->tensors[index]);
    warn_left_whole(cli, &left, "no --layout with as many dimensions matches");
    return true;
}

/* A checkpoint is often that of a module inside or around the planned one: "h.0.ln_1.weight" for
 * "transformer.h.0.ln_1.weight". Finds a parameter by its name or by the end of it. */
typedef struct parameter_index {
    sp_intern_table names, endings; /* to entries; an ending that several have, to NULL */
} parameter_index;

static void index_parameter(parameter_index *index, const sp_tree *entry)
{
    *sp_intern_value(&index->names, entry->key, strlen(entry->key)) = (void *)entry;
    for (const char *dot = entry->key; (dot = strchr(dot, '.'));) {
        bool added;
        dot++;
        const int key = sp_intern(&index->endings, dot, strlen(dot), &added);
        index->endings.keys.items[key].value = added ? (void *)entry : NULL;
    }
}

static const sp_tree *look_up(const sp_intern_table *table, const char *name)
{
    const int key = sp_intern_find(table, name, strlen(name));
    return key < 0 ? NULL : table->keys.items[key].value;
}

static const sp_tree *find_parameter(const parameter_index *index, const char *name)
{
    const sp_tree *entry = look_up(&index->names, name);
    if (!entry)
        entry = look_up(&index->endings, name);
    for (const char *dot = name; !entry && (dot = strchr(dot, '.'));)
        entry = look_up(&index->names, ++dot);
    return entry;
}

static bool apply_parameters(sp_cli *cli, const sp_tree *parameters, reshard_request *request,
                             sp_error *error)
{
    parameter_index index = {{sp_cli_arena(cli)}, {sp_cli_arena(cli)}};
    SP_TREE_EACH (entry, parameters) {
        if (entry->kind != SP_TREE_STRING)
            return sp_fail(error, SP_INVALID, "parameter '%s' has no layout", entry->key);
        index_parameter(&index, entry);
    }
    left_whole left = {0};
    for (size_t at = 0; at < request->n_tensors; at++) {
        const sp_tree *entry = find_parameter(&index, request->tensors[at]->name);
        if (entry)
            request->tensors[at]->layout = (char *)entry->text;
        else
            leave_whole(&left, request->tensors[at]);
    }
    if (left.count == request->n_tensors)
        return sp_fail(error, SP_INVALID,
                       "it is for another model: it has parameters such as '%s', and the "
                       "checkpoint has '%s'",
                       parameters->first->key, left.first);
    warn_left_whole(cli, &left, "the plan has no parameter for");
    return true;
}

static bool adopt_mesh(sp_arena *arena, const sp_tree *mesh, reshard_request *request,
                       sp_error *error)
{
    SP_LIST(int64_t) sizes = {0};
    sp_text text = {arena};
    SP_TREE_EACH (size, mesh) {
        if (size->kind != SP_TREE_INT)
            return sp_fail(error, SP_INVALID, "its mesh is no list of numbers");
        sp_text_printf(&text, "%s%" PRId64, sizes.count ? "x" : "", size->integer);
        *SP_PUSH(arena, &sizes) = size->integer;
    }
    if (!sizes.count)
        return request->n_mesh || sp_fail(error, SP_INVALID, "it has no mesh; add --mesh");
    if (request->n_mesh &&
        (request->n_mesh != (size_t)sizes.count ||
         memcmp(request->mesh, sizes.items, request->n_mesh * sizeof *sizes.items) != 0))
        return sp_fail(error, SP_INVALID,
                       "it is a plan for mesh %s; give that --mesh, or plan for the other",
                       sp_text_string(&text));
    request->mesh = sizes.items;
    request->n_mesh = (size_t)sizes.count;
    return true;
}

/* Only the summary is read, so what `plan --json` prints does as well as a plan file. */
static bool apply_plan(sp_cli *cli, sp_bytes text, reshard_request *request, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    const sp_tree *plan = sp_tree_parse(arena, sp_utf8_from_file(arena, text), error);
    if (!plan)
        return false;
    const sp_tree *parameters = sp_tree_get(plan, "parameters");
    if (!sp_tree_count(parameters) || parameters->kind != SP_TREE_OBJECT)
        return sp_fail(error, SP_INVALID,
                       "it lists no parameters; write a plan with `shardplan plan -o`");
    return adopt_mesh(arena, sp_tree_get(plan, "mesh"), request, error) &&
           apply_parameters(cli, parameters, request, error);
}

bool sp_choose_layouts(sp_cli *cli, reshard_request *request, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    for (size_t index = 0; index < request->n_tensors; index++)
        request->tensors[index]->layout = NULL;
    const char *plan = sp_cli_value(cli, "plan");
    sp_bytes text;
    if (plan ? !sp_file_read(arena, plan, MAX_PLAN_BYTES, &text, error)
             : !apply_globs(cli, request, error))
        return false;
    if (plan && !apply_plan(cli, text, request, error))
        return sp_fail_in(error, "%s", plan);
    for (size_t index = 0; index < request->n_tensors; index++) {
        stored_tensor *tensor = request->tensors[index];
        if (!tensor->layout)
            tensor->layout = memset(sp_alloc(arena, tensor->n_shape + 1, 1), 'R', tensor->n_shape);
    }
    return true;
}
