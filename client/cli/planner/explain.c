/* shardplan explain */
#include "base/suggest.h"
#include "base/text.h"
#include "client/cli/planner/plan_file.h"
#include "client/cli/planner/report.h"
#include "client/cli/planner/runners.h"
#include "client/cli/table.h"

#include <fnmatch.h>
#include <math.h>
#include <string.h>

enum { COSTLIEST_NODES = 10 };

static bool reads(const sp_plan_message *plan, size_t node, const char *name)
{
    for (size_t i = 0; i < plan->nodes[node]->n_operands; i++) {
        const size_t tensor = (size_t)plan->nodes[node]->operands[i]->tensor;
        if (strcmp(plan->names->tensors[tensor], name) == 0 ||
            strcmp(sp_tensor_label(plan, tensor), name) == 0)
            return true;
    }
    return false;
}

typedef SP_LIST(size_t) node_list;

static bool is_named(const sp_plan_message *plan, size_t node, const char *name)
{
    bool matches = strcmp(plan->names->nodes[node], name) == 0;
    for (size_t i = 0; i < plan->nodes[node]->n_outputs; i++)
        matches |= strcmp(plan->names->tensors[plan->nodes[node]->outputs[i]], name) == 0;
    return matches;
}

/* "" around the outermost. */
static const char *outer_module(sp_arena *arena, const char *path)
{
    const char *dot = strrchr(path, '.');
    return dot ? sp_strndup(arena, path, (size_t)(dot - path)) : "";
}

/* Whether `path`, which may be a glob, is that of the module or of one around it. */
static bool is_within(sp_arena *arena, const char *module, const char *path)
{
    for (; *module; module = outer_module(arena, module))
        if (strcmp(path, module) == 0 || fnmatch(path, module, 0) == 0)
            return true;
    return false;
}

static bool explain_no_node(sp_arena *arena, const sp_plan_message *plan, const char *name,
                            sp_error *error)
{
    sp_suggestion suggestion = {name};
    for (size_t n = 0; n < plan->n_nodes; n++) {
        if (reads(plan, n, name))
            return sp_fail(error, SP_INVALID,
                           "'%s' is an input or a parameter, and only ops have strategies; name a "
                           "node that reads it, such as '%s'",
                           name, plan->names->nodes[n]);
        sp_suggestion_offer(&suggestion, plan->names->nodes[n]);
    }
    for (size_t m = 0; m < plan->names->n_modules; m++)
        for (const char *path = plan->names->modules[m]; *path; path = outer_module(arena, path))
            sp_suggestion_offer(&suggestion, path);
    return sp_fail(error, SP_INVALID, "the plan has no node '%s', and no such module%s", name,
                   sp_suggestion_text(arena, &suggestion));
}

/* A node's name comes before a module's path. */
static node_list find_nodes(sp_arena *arena, const sp_plan_message *plan, const char *name)
{
    node_list found = {0};
    for (size_t n = 0; n < plan->n_nodes; n++)
        if (is_named(plan, n, name)) {
            *SP_PUSH(arena, &found) = n;
            return found;
        }
    for (size_t n = 0; n < plan->n_nodes; n++)
        if (is_within(arena, sp_module_of(plan, n), name))
            *SP_PUSH(arena, &found) = n;
    return found;
}

static double extra_seconds(const Shardplan__V1__Alternative *alternative)
{
    return alternative->extra_compute_seconds + alternative->extra_traffic_seconds;
}

/* The pin on one of the node's outputs, or NULL. */
static const char *pin_on(const sp_plan_message *plan, const Shardplan__V1__PlanNode *node)
{
    for (size_t p = 0; p < plan->names->n_pins; p++)
        for (size_t t = 0; t < plan->names->pins[p]->n_tensors; t++)
            for (size_t i = 0; i < node->n_outputs; i++)
                if (plan->names->pins[p]->tensors[t] == node->outputs[i])
                    return plan->names->pins[p]->pin;
    return NULL;
}

static const char *reason_for(sp_arena *arena, const sp_plan_message *plan, size_t n)
{
    const Shardplan__V1__PlanNode *node = plan->nodes[n];
    if (sp_strategy_of(plan, n)->fallback)
        return "Its op has no rule, so it runs replicated.";
    sp_opaque_part part;
    if (sp_opaque_part_of(plan, n, &part))
        return sp_format(arena, "It runs eagerly: %s.", part.reason);
    const char *pin = pin_on(plan, node);
    if (pin)
        return sp_format(arena, "The pin '%s' fixes the layout of its result.", pin);
    if (!node->n_alternatives)
        return "No other strategy goes with its neighbours'.";
    const Shardplan__V1__Alternative *next = plan->alternatives[node->alternatives[0]];
    if (extra_seconds(next) > 0)
        return sp_format(arena,
                         "It is the fastest beside its neighbours: the next adds %s, mostly %s.",
                         sp_seconds_text(arena, extra_seconds(next)),
                         next->extra_traffic_seconds > next->extra_compute_seconds ? "in traffic"
                                                                                   : "in compute");
    if (extra_seconds(next) == 0)
        return "No other strategy is faster beside its neighbours.";
    if (plan->names->n_pins || *plan->options->baseline || plan->options->random_seed)
        return sp_format(
            arena, "A faster strategy exists, but not under %s or within the memory limit.",
            plan->names->n_pins ? sp_format(arena, "the pins ('%s'%s)", plan->names->pins[0]->pin,
                                            plan->names->n_pins > 1 ? ", ..." : "")
            : plan->options->random_seed ? "this random seed"
                                         : "this baseline");
    return next->extra_bytes > 0 ? "A faster strategy exists, but it takes more memory."
                                 : "A faster strategy exists; the memory limit rules it "
                                   "out, or the gain lies within the search's gap.";
}

static const char *signed_seconds(sp_arena *arena, double seconds)
{
    return sp_format(arena, "%s%s", seconds < 0 ? "-" : "+", sp_seconds_text(arena, fabs(seconds)));
}

static void print_tensor(sp_cli *cli, const sp_plan_message *plan, const char *role, size_t tensor,
                         const char *how)
{
    const Shardplan__V1__TensorType *type = sp_type_of(plan, tensor);
    sp_cli_print(cli, "  %s %s (%s %s): %s\n", role, sp_tensor_label(plan, tensor), type->dtype,
                 sp_sizes_text(sp_cli_arena(cli), type->shape, type->n_shape), how);
}

static void print_runners_up(sp_cli *cli, const sp_plan_message *plan,
                             const Shardplan__V1__PlanNode *node)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_table *table = sp_table_create(cli, "strategy|>compute|>traffic|>memory");
    for (size_t i = 0; i < node->n_alternatives; i++) {
        const Shardplan__V1__Alternative *other = plan->alternatives[node->alternatives[i]];
        const int64_t bytes = other->extra_bytes == INT64_MIN ? -INT64_MAX : other->extra_bytes;
        sp_table_cell(table, "%s", other->name);
        sp_table_cell(table, "%s", signed_seconds(arena, other->extra_compute_seconds));
        sp_table_cell(table, "%s", signed_seconds(arena, other->extra_traffic_seconds));
        sp_table_cell(table, "%s%s", bytes < 0 ? "-" : "+",
                      sp_bytes_text(arena, bytes < 0 ? -bytes : bytes));
    }
    sp_cli_print(cli, "\nRunners-up, if all other nodes kept their strategies\n");
    sp_table_print(table, 2);
}

static void print_node(sp_cli *cli, const sp_plan_message *plan, size_t n)
{
    sp_arena *arena = sp_cli_arena(cli);
    const Shardplan__V1__PlanNode *node = plan->nodes[n];
    const Shardplan__V1__Strategy *strategy = sp_strategy_of(plan, n);
    sp_cli_print(cli, "%s: %s%s%s\nStrategy: %s\n%s\n\n", plan->names->nodes[n], strategy->op,
                 *sp_module_of(plan, n) ? " in " : "", sp_module_of(plan, n), strategy->name,
                 reason_for(arena, plan, n));
    for (size_t i = 0; i < node->n_operands; i++) {
        const int redistribution = node->operands[i]->redistribution;
        print_tensor(cli, plan, "reads", (size_t)node->operands[i]->tensor,
                     redistribution < 0 ? sp_shown_layout(strategy->inputs[i])
                                        : sp_redistribution_text(arena, plan, redistribution));
    }
    for (size_t i = 0; i < node->n_outputs; i++)
        print_tensor(cli, plan, "makes", node->outputs[i], sp_shown_layout(strategy->outputs[i]));
    sp_cli_print(cli, "  takes %s forward and %s backward, and saves %s for backward\n",
                 sp_seconds_text(arena, strategy->forward_seconds),
                 sp_seconds_text(arena, strategy->backward_seconds),
                 sp_bytes_text(arena, strategy->saved_bytes));
    if (node->n_alternatives)
        print_runners_up(cli, plan, node);
}

static void write_node(sp_json *json, const sp_plan_message *plan, size_t n)
{
    const Shardplan__V1__Strategy *strategy = sp_strategy_of(plan, n);
    sp_json_begin_object(json, NULL);
    sp_json_string(json, "node", plan->names->nodes[n]);
    sp_json_string(json, "module", sp_module_of(plan, n));
    sp_json_string(json, "op", strategy->op);
    sp_json_string(json, "strategy", strategy->name);
    sp_json_strings(json, "inputs", strategy->inputs, strategy->n_inputs);
    sp_json_strings(json, "outputs", strategy->outputs, strategy->n_outputs);
    sp_json_double(json, "forward_seconds", strategy->forward_seconds);
    sp_json_double(json, "backward_seconds", strategy->backward_seconds);
    sp_json_string(json, "reason", reason_for(sp_json_arena(json), plan, n));
    sp_json_begin_array(json, "alternatives");
    for (size_t i = 0; i < plan->nodes[n]->n_alternatives; i++)
        sp_json_message(json, NULL, plan->alternatives[plan->nodes[n]->alternatives[i]],
                        SP_WRITE_DEFAULTS);
    sp_json_end_array(json);
    sp_json_end_object(json);
}

typedef struct strategy_total {
    size_t first_node, node_count;
    double seconds;
} strategy_total;

/* Alike nodes count together. Returns how many there are, costliest first. */
static size_t find_costliest(sp_arena *arena, const sp_plan_message *plan,
                             strategy_total costliest[COSTLIEST_NODES])
{
    strategy_total *totals = SP_NEW(arena, strategy_total, plan->n_strategies);
    for (size_t n = 0; n < plan->n_nodes; n++) {
        strategy_total *total = &totals[plan->nodes[n]->strategy];
        total->first_node = total->node_count++ ? total->first_node : n;
        total->seconds +=
            sp_strategy_of(plan, n)->forward_seconds + sp_strategy_of(plan, n)->backward_seconds;
    }
    for (size_t count = 0;; count++) {
        strategy_total *most = NULL;
        for (size_t s = 0; s < plan->n_strategies; s++)
            if (totals[s].node_count && (!most || totals[s].seconds > most->seconds))
                most = &totals[s];
        if (!most || count == COSTLIEST_NODES)
            return count;
        costliest[count] = *most;
        most->node_count = 0;
    }
}

static void explain_plan(sp_cli *cli, const sp_plan_response *response)
{
    const sp_plan_message *plan = response->plan;
    strategy_total costliest[COSTLIEST_NODES];
    const size_t count = find_costliest(sp_cli_arena(cli), plan, costliest);
    sp_json *json = sp_cli_json(cli);
    if (json) {
        sp_json_begin_array(json, NULL);
        for (size_t i = 0; i < count; i++)
            write_node(json, plan, costliest[i].first_node);
        sp_json_end_array(json);
        return;
    }
    sp_table *table = sp_table_create(cli, "node|>alike|>compute|strategy|module");
    for (size_t i = 0; i < count; i++) {
        const size_t n = costliest[i].first_node;
        sp_table_cell(table, "%s", plan->names->nodes[n]);
        sp_table_cell(table, "%zu", costliest[i].node_count);
        sp_table_cell(table, "%s", sp_seconds_text(sp_cli_arena(cli), costliest[i].seconds));
        sp_table_cell(table, "%s", sp_strategy_of(plan, n)->name);
        sp_table_cell(table, "%s", sp_module_of(plan, n));
    }
    sp_print_plan(cli, response);
    sp_cli_print(cli, "\nThe costliest nodes (--node NAME explains one, or a module)\n");
    sp_table_print(table, 2);
}

static void print_module(sp_cli *cli, const sp_plan_message *plan, node_list nodes)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_table *table = sp_table_create(cli, "node|>compute|strategy|module");
    size_t costliest = 0;
    double total = 0, most = -1;
    for (int i = 0; i < nodes.count; i++) {
        const size_t n = nodes.items[i];
        const Shardplan__V1__Strategy *strategy = sp_strategy_of(plan, n);
        const double seconds = strategy->forward_seconds + strategy->backward_seconds;
        sp_table_cell(table, "%s", plan->names->nodes[n]);
        sp_table_cell(table, "%s", sp_seconds_text(arena, seconds));
        sp_table_cell(table, "%s", strategy->name);
        sp_table_cell(table, "%s", sp_module_of(plan, n));
        costliest = seconds > most ? n : costliest;
        most = fmax(most, seconds);
        total += seconds;
    }
    sp_cli_print(cli, "%d nodes, which compute for %s\n", nodes.count,
                 sp_seconds_text(arena, total));
    sp_table_print(table, 2);
    sp_cli_print(cli, "\nThe costliest is ");
    print_node(cli, plan, costliest);
}

static void explain_nodes(sp_cli *cli, const sp_plan_message *plan, node_list nodes)
{
    sp_json *json = sp_cli_json(cli);
    if (json && nodes.count == 1) {
        write_node(json, plan, nodes.items[0]);
    } else if (json) {
        sp_json_begin_array(json, NULL);
        for (int i = 0; i < nodes.count; i++)
            write_node(json, plan, nodes.items[i]);
        sp_json_end_array(json);
    } else {
        if (nodes.count == 1)
            print_node(cli, plan, nodes.items[0]);
        else
            print_module(cli, plan, nodes);
        sp_print_legend(cli, plan);
    }
}

bool sp_run_explain(sp_cli *cli, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    if (sp_cli_argument(cli, 1) && sp_cli_has(cli, "node"))
        return sp_cli_misused(cli, error, "give either a NAME or --node");
    sp_plan_file file;
    if (!sp_plan_file_read(cli, sp_cli_argument(cli, 0), &file, error))
        return false;
    const char *typed =
        sp_cli_has(cli, "node") ? sp_cli_value(cli, "node") : sp_cli_argument(cli, 1);
    if (!typed) {
        explain_plan(cli, &file.response);
        return true;
    }
    const char *name = sp_trimmed(arena, typed);
    const node_list nodes = find_nodes(arena, file.response.plan, name);
    if (!nodes.count)
        return explain_no_node(arena, file.response.plan, name, error);
    explain_nodes(cli, file.response.plan, nodes);
    return true;
}
