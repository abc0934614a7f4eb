/* An export's signature and symbols, around its main graph. */
#include "client/lib/graph/export.h"

#include "base/checked.h"

#include <inttypes.h>
#include <string.h>

enum { NEWEST_SCHEMA = 8 };

static const struct {
    const char *spec, *target_key;
    Shardplan__V1__Input__Kind kind;
} input_kinds[] = {
    {"parameter", "parameter_name", SHARDPLAN__V1__INPUT__KIND__PARAMETER},
    {"buffer", "buffer_name", SHARDPLAN__V1__INPUT__KIND__BUFFER},
    {"tensor_constant", "tensor_constant_name", SHARDPLAN__V1__INPUT__KIND__CONSTANT},
    {"user_input", "", SHARDPLAN__V1__INPUT__KIND__USER},
    {"constant_input", "", SHARDPLAN__V1__INPUT__KIND__USER},
};

static bool describe_input(const sp_export_scope *scope, const sp_tree *spec,
                           Shardplan__V1__Input *input)
{
    sp_export_reader *reader = scope->reader;
    int kind = 0;
    while (kind < SP_COUNT_OF(input_kinds) && strcmp(spec->key, input_kinds[kind].spec) != 0)
        kind++;
    if (kind == SP_COUNT_OF(input_kinds))
        return sp_fail(reader->error, SP_UNSUPPORTED, "an input of the kind '%s' cannot be planned",
                       spec->key);
    input->kind = input_kinds[kind].kind;
    const char *target = sp_tree_text(spec, input_kinds[kind].target_key);
    const char *constant_name = sp_tree_text(spec, "name");
    const sp_tree *constant = sp_tree_get(spec, "value");
    if (target)
        input->target = (char *)target;
    if (constant_name) {
        input->name = (char *)constant_name;
        return !sp_tree_get(constant, "as_int") ||
               sp_export_read_size(reader, constant, &input->scalar);
    }
    return sp_export_read_meta(reader, sp_export_recorded(&scope->tensors, input->name), true,
                               &input->meta) &&
           sp_export_read_size(reader, sp_export_recorded(&scope->integers, input->name),
                               &input->scalar);
}

static bool check_specs(sp_export_reader *reader, const sp_tree *specs, size_t count)
{
    size_t found = 0;
    SP_TREE_EACH (spec, specs)
        found += spec->count == 1;
    return (found == count && sp_tree_count(specs) == count) ||
           sp_fail(reader->error, SP_INVALID,
                   "the signature does not match the graph's inputs and outputs");
}

static bool describe_inputs(const sp_export_scope *scope, const sp_tree *specs,
                            Shardplan__V1__Body *body)
{
    Shardplan__V1__Input **input = body->inputs;
    if (!check_specs(scope->reader, specs, body->n_inputs))
        return false;
    for (const sp_tree *spec = sp_tree_first(specs); spec; spec = spec->next, input++)
        if (!describe_input(scope, spec->first, *input))
            return sp_fail_in(scope->reader->error, "input '%s'", (*input)->name);
    return true;
}

static const char *written_input(sp_intern_table *by_target, const sp_tree *spec)
{
    const char *target = sp_tree_text(spec, "buffer_name");
    if (!target && !(target = sp_tree_text(spec, "parameter_name")))
        return sp_tree_text(spec, "user_input_name");
    return *sp_intern_value(by_target, target, strlen(target));
}

/* A functionalised export returns what it writes along with the user's results. */
static bool set_mutations_aside(sp_export_reader *reader, const sp_tree *specs,
                                Shardplan__V1__Graph *graph)
{
    Shardplan__V1__Body *body = graph->bodies[0];
    if (!check_specs(reader, specs, body->n_outputs))
        return false;
    sp_intern_table by_target = {reader->scratch};
    for (size_t i = 0; i < body->n_inputs; i++)
        *sp_intern_value(&by_target, body->inputs[i]->target, strlen(body->inputs[i]->target)) =
            body->inputs[i]->name;
    graph->mutations =
        sp_messages_new(reader->arena, &shardplan__v1__mutation__descriptor, body->n_outputs);
    Shardplan__V1__Item **output = body->outputs;
    body->n_outputs = 0;
    for (const sp_tree *spec = sp_tree_first(specs); spec; spec = spec->next, output++) {
        const char *kind = spec->first->key;
        if (strcmp(kind, "user_output") == 0) {
            body->outputs[body->n_outputs++] = *output;
            continue;
        }
        const char *written = written_input(&by_target, spec->first);
        if (!strstr(kind, "_mutation") || !written ||
            (*output)->kind_case != SHARDPLAN__V1__ITEM__KIND_TENSOR)
            return sp_fail(reader->error, SP_UNSUPPORTED,
                           "an output of the kind '%s' cannot be planned; export the forward pass",
                           kind);
        graph->mutations[graph->n_mutations]->input = (char *)written;
        graph->mutations[graph->n_mutations++]->value = (*output)->tensor;
    }
    return true;
}

typedef SP_LIST(Shardplan__V1__Symbol *) symbol_list;

static Shardplan__V1__Symbol *add_symbol(sp_arena *arena, symbol_list *symbols, const char *name)
{
    Shardplan__V1__Symbol *symbol = sp_message_new(arena, &shardplan__v1__symbol__descriptor);
    symbol->name = (char *)name;
    symbol->min = INT64_MIN;
    return *SP_PUSH(arena, symbols) = symbol;
}

static void add_hint(sp_arena *arena, symbol_list *symbols, const sp_tree *size)
{
    const char *expression = sp_tree_text(sp_tree_get(size, "as_expr"), "expr_str");
    int64_t hint;
    if (!expression || !sp_export_example(size, &hint))
        return;
    Shardplan__V1__Symbol *symbol = add_symbol(arena, symbols, expression);
    symbol->example_case = SHARDPLAN__V1__SYMBOL__EXAMPLE_HINT;
    symbol->hint = hint;
}

/* Ranges and example values, each by expression. The daemon solves for the symbols. */
static void add_symbols(const sp_export_scope *scope, const sp_tree *ranges,
                        Shardplan__V1__Graph *graph)
{
    sp_arena *arena = scope->reader->arena;
    symbol_list symbols = {0};
    SP_TREE_EACH (range, ranges) {
        Shardplan__V1__Symbol *symbol = add_symbol(arena, &symbols, range->key);
        sp_tree_int(range, "min_val", &symbol->min);
        if (sp_tree_int(range, "max_val", &symbol->max))
            symbol->upper_case = SHARDPLAN__V1__SYMBOL__UPPER_MAX;
    }
    for (size_t i = 0; i < graph->bodies[0]->n_inputs; i++) {
        const char *name = graph->bodies[0]->inputs[i]->name;
        add_hint(arena, &symbols, sp_export_recorded(&scope->integers, name));
        SP_TREE_EACH (size, sp_tree_get(sp_export_recorded(&scope->tensors, name), "sizes"))
            add_hint(arena, &symbols, size);
    }
    graph->symbols = symbols.items;
    graph->n_symbols = (size_t)symbols.count;
}

static bool read_program(sp_export_reader *reader, const sp_tree *program,
                         Shardplan__V1__Graph *graph)
{
    const sp_tree *module = sp_tree_get(program, "graph_module");
    const sp_tree *signature = sp_tree_get(module, "signature");
    int64_t schema = 0;
    if (sp_tree_int(sp_tree_get(program, "schema_version"), "major", &schema) &&
        schema > NEWEST_SCHEMA)
        return sp_fail(reader->error, SP_UNSUPPORTED,
                       "its schema version %" PRId64 " is newer than %d, which this release reads; "
                       "upgrade shardplan, or plan from Python",
                       schema, NEWEST_SCHEMA);
    sp_export_scope scope;
    if (!sp_export_read_body(reader, sp_tree_get(module, "graph"), &scope))
        return false;
    graph->bodies = reader->bodies.items;
    graph->n_bodies = (size_t)reader->bodies.count;
    if (!describe_inputs(&scope, sp_tree_get(signature, "input_specs"), graph->bodies[0]))
        return false;
    add_symbols(&scope, sp_tree_get(program, "range_constraints"), graph);
    return set_mutations_aside(reader, sp_tree_get(signature, "output_specs"), graph);
}

Shardplan__V1__Graph *sp_export_read(sp_arena *arena, sp_arena *scratch, const sp_tree *program,
                                     sp_error *error)
{
    sp_export_reader reader = {arena, scratch, error, .metas = {scratch}};
    Shardplan__V1__Graph *graph = sp_message_new(arena, &shardplan__v1__graph__descriptor);
    return read_program(&reader, program, graph) ? graph : NULL;
}
