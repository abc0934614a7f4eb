/* shardplan diff. Plans are matched by names, so they may be for different graphs. */
#include "base/intern.h"
#include "base/text.h"
#include "client/cli/planner/plan_file.h"
#include "client/cli/planner/report_pipeline.h"
#include "client/cli/planner/runners.h"
#include "client/cli/table.h"

#include <string.h>

enum { SHOWN_ROWS = 40 };

typedef struct entry {
    const char *name;
    const char *group;    /* what entries that differ alike are shown under */
    const char *value[2]; /* NULL where a plan lacks it */
} entry;

typedef struct comparison {
    sp_intern_table names;
    SP_LIST(entry) entries;
} comparison;

typedef struct comparisons {
    comparison parameters, inputs, nodes; /* buffers and constants count as inputs */
} comparisons;

static void note(comparison *c, int side, const char *name, const char *group, const char *value)
{
    bool added;
    const int number = sp_intern(&c->names, name, strlen(name), &added);
    if (added)
        *SP_PUSH(c->names.arena, &c->entries) = (entry){name, group};
    c->entries.items[number].value[side] = value;
}

static bool differs(const entry *e)
{
    return !e->value[0] || !e->value[1] || strcmp(e->value[0], e->value[1]) != 0;
}

static void collect(sp_arena *arena, const sp_plan_message *plan, int side, comparisons *all)
{
    for (size_t t = 0; t < plan->n_tensors; t++) {
        const Shardplan__V1__TensorType *type = sp_type_of(plan, t);
        if (type->kind == SHARDPLAN__V1__TENSOR_TYPE__KIND__COMPUTED)
            continue;
        const bool is_parameter = type->kind == SHARDPLAN__V1__TENSOR_TYPE__KIND__PARAMETER;
        const char *label = sp_tensor_label(plan, t);
        note(is_parameter ? &all->parameters : &all->inputs, side, label,
             sp_name_pattern(arena, label), type->layout);
    }
    for (size_t n = 0; n < plan->n_nodes; n++)
        note(&all->nodes, side, plan->names->nodes[n],
             sp_format(arena, "%s%s%s", sp_name_pattern(arena, sp_module_of(plan, n)),
                       *sp_module_of(plan, n) ? ": " : "", sp_strategy_of(plan, n)->op),
             sp_strategy_of(plan, n)->name);
}

static void write_changes(sp_json *json, const char *key, const comparison *c)
{
    sp_json_begin_object(json, key);
    for (int i = 0; i < c->entries.count; i++) {
        const entry *e = &c->entries.items[i];
        if (!differs(e))
            continue;
        sp_json_begin_array(json, e->name);
        for (int side = 0; side < 2; side++)
            if (e->value[side])
                sp_json_string(json, NULL, e->value[side]);
            else
                sp_json_null(json, NULL);
        sp_json_end_array(json);
    }
    sp_json_end_object(json);
}

static void write_diff(sp_json *json, const sp_plan_message *const plans[2], const comparisons *all)
{
    sp_json_begin_object(json, NULL);
    sp_json_begin_array(json, "step_seconds");
    sp_json_double(json, NULL, plans[0]->step_seconds);
    sp_json_double(json, NULL, plans[1]->step_seconds);
    sp_json_end_array(json);
    sp_json_ints(json, "peak_bytes", (int64_t[]){plans[0]->peak_bytes, plans[1]->peak_bytes}, 2);
    sp_json_begin_array(json, "spread");
    for (int side = 0; side < 2; side++)
        sp_json_string(json, NULL, sp_spread_text(sp_json_arena(json), plans[side]));
    sp_json_end_array(json);
    write_changes(json, "parameters", &all->parameters);
    write_changes(json, "inputs", &all->inputs);
    write_changes(json, "nodes", &all->nodes);
    sp_json_end_object(json);
}

static void print_figures(sp_cli *cli, const sp_plan_message *const plans[2])
{
    static const char *const labels[] = {"made for", "step time",       "peak memory",
                                         "traffic",  "redistributions", "recomputed blocks",
                                         "spread"};
    sp_arena *arena = sp_cli_arena(cli);
    sp_table *table = sp_table_create(cli, "|first|second");
    for (size_t row = 0; row < sizeof labels / sizeof *labels; row++) {
        sp_table_cell(table, "%s", labels[row]);
        for (int side = 0; side < 2; side++) {
            const sp_plan_message *plan = plans[side];
            const char *const figures[] = {sp_plan_setting_text(arena, plan),
                                           sp_seconds_text(arena, plan->step_seconds),
                                           sp_bytes_text(arena, plan->peak_bytes),
                                           sp_bytes_text(arena, plan->traffic_bytes),
                                           sp_format(arena, "%zu", plan->n_redistributions),
                                           sp_format(arena, "%zu", plan->n_recomputed_blocks),
                                           sp_spread_text(arena, plan)};
            sp_table_cell(table, "%s", figures[row]);
        }
    }
    sp_table_print(table, 0);
}

static const char *shown(const char *value)
{
    return value ? sp_shown_layout(value) : "(absent)";
}

static void print_changes(sp_cli *cli, const char *what, const comparison *c)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_intern_table known = {arena};
    const entry **rows = SP_NEW(arena, const entry *, c->entries.count);
    int *counts = SP_NEW(arena, int, c->entries.count), changed = 0;
    for (int i = 0; i < c->entries.count; i++) {
        const entry *e = &c->entries.items[i];
        if (!differs(e))
            continue;
        const char *key =
            sp_format(arena, "%s\n%s\n%s", e->group, shown(e->value[0]), shown(e->value[1]));
        const int row = sp_intern(&known, key, strlen(key), NULL);
        rows[row] = e;
        counts[row]++;
        changed++;
    }
    sp_cli_print(cli, "\n%d of %d %s differ\n", changed, c->entries.count, what);
    sp_table *table = sp_table_create(cli, "name|>count|first|second");
    for (int row = 0; row < known.keys.count && row < SHOWN_ROWS; row++) {
        sp_table_cell(table, "%s", rows[row]->group);
        sp_table_cell(table, "%d", counts[row]);
        sp_table_cell(table, "%s", shown(rows[row]->value[0]));
        sp_table_cell(table, "%s", shown(rows[row]->value[1]));
    }
    if (changed)
        sp_table_print(table, 2);
    if (known.keys.count > SHOWN_ROWS)
        sp_cli_print(cli, "  and %d more rows; --json lists them all\n",
                     known.keys.count - SHOWN_ROWS);
}

bool sp_run_diff(sp_cli *cli, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    const sp_plan_message *plans[2];
    comparisons all = {{{arena}}, {{arena}}, {{arena}}};
    for (int side = 0; side < 2; side++) {
        sp_plan_file file;
        if (!sp_plan_file_read(cli, sp_cli_argument(cli, side), &file, error))
            return false;
        plans[side] = file.response.plan;
        collect(arena, plans[side], side, &all);
    }
    if (sp_cli_json(cli)) {
        write_diff(sp_cli_json(cli), plans, &all);
        return true;
    }
    print_figures(cli, plans);
    print_changes(cli, "parameters' layouts", &all.parameters);
    print_changes(cli, "inputs' and buffers' layouts", &all.inputs);
    print_changes(cli, "nodes' strategies", &all.nodes);
    return true;
}
