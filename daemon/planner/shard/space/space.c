#include "daemon/planner/shard/space/space.h"

#include "base/checked.h"
#include "daemon/planner/program/chunk_cost.h"
#include "daemon/planner/program/held.h"
#include "daemon/planner/shard/space/savings.h"
#include "daemon/planner/shard/strategy/op_cost.h"

#include <math.h>
#include <string.h>

/* The search's work grows with the cube of a list's length, for each distinct op. Past these sums
 * of cubes the space is made coarser. */
static const double BRIEF_COPY_WORK = 2e8, FOLLOWING_WORK = 2e10;
enum { LONGEST_LIST = 700 };

typedef struct builder {
    sp_space *space;
    sp_option_lists *lists;
    const sp_options **op_options; /* by node */
    bool *block_is_recomputable;
    int *readers_served; /* by value */
} builder;

/* It needs a backward to save memory for, and, unless the model asks, more than one op to save it
 * on. */
static bool can_be_recomputed(const sp_flow *flow, int block)
{
    int with_backward = 0;
    for (int n = flow->block_first[block]; n <= flow->block_last[block]; n++) {
        if (flow->sites[n].rule->runs_once)
            return false;
        with_backward += sp_site_has_backward(&flow->sites[n]) && !flow->sites[n].is_view;
    }
    return with_backward >= (flow->graph->nodes[flow->block_first[block]].checkpoint ? 1 : 2);
}

bool sp_backward_reads_parameter(const sp_space *space, int value)
{
    const sp_value_flow *flow = &space->flow->values[value];
    for (int r = 0; r < flow->readers.count; r++) {
        const sp_reader *reader = &flow->readers.items[r];
        if (sp_lives_into_backward(space->graph, reader->end))
            return true;
        if (reader->kind == SP_READ_BY_NODE &&
            space->variables.items[space->op_variables[reader->index]].block >= 0)
            return true;
    }
    return false;
}

/* About how many strategies the node has when `axis_count` axes choose freely. */
static double estimated_options(const sp_op_site *site, int axis_count)
{
    int roles = 1 + (site->may_be_partial && site->rule->linear_count);
    for (int f = 0; f < site->rule->factor_count; f++)
        if (sp_factor_may_split(&site->rule->factors[f]) && site->rule->factors[f].size.value > 1)
            roles += 1 + (site->inner_factors ? site->inner_factors[f].cut_count : 0);
    return pow(roles, axis_count);
}

static double estimated_work(sp_arena *arena, const sp_flow *flow, int axis_count)
{
    bool *counted = SP_NEW(arena, bool, flow->graph->signature_count);
    double work = 0;
    for (int n = 0; n < flow->graph->node_count; n++) {
        if (counted[flow->graph->nodes[n].signature])
            continue;
        counted[flow->graph->nodes[n].signature] = true;
        const double options = estimated_options(&flow->sites[n], axis_count);
        work += options > LONGEST_LIST ? INFINITY : pow(options, 3);
    }
    return work;
}

/* Slow axes give up their own choice first: they nearly always all split the batch. */
static sp_axis_set following_axes(sp_arena *arena, const sp_flow *flow, const sp_mesh *mesh,
                                  bool is_rough, double *work)
{
    int free_axes = 0;
    for (int a = 0; a < mesh->axis_count; a++)
        free_axes += mesh->size[a] > 1;
    sp_axis_set tied_axes = 0;
    *work = estimated_work(arena, flow, free_axes);
    for (int a = 1; a < mesh->axis_count && (is_rough || (free_axes > 2 && *work > FOLLOWING_WORK));
         a++) {
        if (mesh->size[a] == 1 || mesh->size[a - 1] == 1)
            continue;
        tied_axes |= 1U << a;
        *work = estimated_work(arena, flow, --free_axes);
    }
    return tied_axes;
}

static int add_variable(builder *b, sp_variable_kind kind, int subject, int block,
                        const sp_options *options)
{
    *SP_PUSH(b->space->arena, &b->space->variables) =
        (sp_variable){kind, subject, block, options, -1};
    return b->space->variables.count - 1;
}

static int add_link(builder *b, sp_tensor_link link)
{
    *SP_PUSH(b->space->arena, &b->space->links) = link;
    return b->space->links.count - 1;
}

/* Puts a copy between `link` and its reader; `link` then starts at the copy. */
static int insert_copy(builder *b, sp_tensor_link *link, sp_variable_kind kind, int block,
                       const sp_options *options)
{
    sp_tensor_link feeding = *link;
    feeding.to = add_variable(b, kind, link->value, block, options);
    feeding.wanted = options->inputs[0];
    const int number = add_link(b, feeding);
    b->space->variables.items[feeding.to].feeding_link = number;
    link->from = feeding.to;
    link->offered = options->outputs[0];
    return feeding.to;
}

static int reader_block(const builder *b, const sp_reader *reader)
{
    const int block =
        reader->kind == SP_READ_BY_NODE ? b->space->graph->nodes[reader->index].block : -1;
    return block >= 0 && b->block_is_recomputable[block] ? block : -1;
}

static bool writes_in_place(const sp_graph *graph, const sp_reader *reader)
{
    return reader->kind == SP_READ_BY_NODE &&
           graph->nodes[reader->index].rule->operands[reader->operand].updated;
}

/* The one option that a pipeline leaves a stored tensor or a result, or NULL. */
static const sp_options *fixed_option(builder *b, int v)
{
    const sp_space *space = b->space;
    const sp_chunk_terms *terms = space->settings->chunk;
    if (!terms || !terms->fixed || !terms->fixed[v])
        return NULL;
    const sp_placed *placed =
        sp_place(space->pairs, sp_layouts_of(space->pairs, &space->graph->values[v].meta->shape),
                 terms->fixed[v]);
    const sp_pair_column only = {
        sp_copy(space->arena, &(sp_layout_pair){placed, placed}, 1, sizeof(sp_layout_pair)), 1};
    return sp_copy_options(b->lists, &only, 1, space->flow->values[v].has_gradient, SP_UNTRACKED,
                           SP_UNTRACKED);
}

static const sp_options *stored_options(builder *b, int v)
{
    const sp_options *fixed = fixed_option(b, v);
    return fixed ? fixed : sp_stored_options(b->lists, v, false, b->space->pinned[v]);
}

static const sp_options *result_options(builder *b, int v)
{
    const sp_options *fixed = fixed_option(b, v);
    return fixed ? fixed : sp_stored_options(b->lists, v, true, NULL);
}

static sp_pair_column wanted_by(builder *b, int v, const sp_reader *reader)
{
    const sp_options *options =
        reader->kind == SP_READ_BY_NODE ? b->op_options[reader->index]
        : reader->kind == SP_READ_AS_RESULT
            ? result_options(b, v)
            : stored_options(b, b->space->graph->writes[reader->index].target);
    return (sp_pair_column){options->inputs[reader->operand], options->count};
}

static void add_stored(builder *b, int v)
{
    sp_value_path *path = &b->space->paths[v];
    if (path->produced)
        return;
    const sp_options *options = stored_options(b, v);
    path->producer = add_variable(b, SP_STORED, v, -1, options);
    path->produced = options->outputs[0];
}

/* A shared copy is in a layout that some reader wants, or stays as it was made. */
static const sp_options *shared_options(builder *b, int v, sp_copy_mode first, sp_copy_mode last)
{
    const sp_space *space = b->space;
    const sp_value_flow *flow = &space->flow->values[v];
    const sp_value_path *path = &space->paths[v];
    sp_pair_column *columns = SP_NEW(space->arena, sp_pair_column, flow->readers.count + 2);
    int count = 0;
    for (int r = 0; r < flow->readers.count; r++) {
        const sp_pair_column wanted = wanted_by(b, v, &flow->readers.items[r]);
        int known = 0;
        while (known < count && columns[known].pairs != wanted.pairs)
            known++;
        if (known == count)
            columns[count++] = wanted;
    }
    if (flow->readers.count > 1)
        columns[count++] =
            (sp_pair_column){path->produced, space->variables.items[path->producer].options->count};
    if (b->space->pinned_by_copy[v]) {
        const sp_layout_pair pinned = {space->pinned[v]};
        columns[count++] = (sp_pair_column){sp_copy(space->arena, &pinned, 1, sizeof pinned), 1};
    }
    return sp_copy_options(b->lists, columns, count, flow->has_gradient, first, last);
}

static void add_shared_copy(builder *b, sp_tensor_link link)
{
    const int v = link.value;
    const sp_value *value = &b->space->graph->values[v];
    const sp_value_flow *flow = &b->space->flow->values[v];
    int block = reader_block(b, link.reader);
    for (int r = 0; r < flow->readers.count; r++) {
        block = reader_block(b, &flow->readers.items[r]) == block ? block : -1;
        if (writes_in_place(b->space->graph, &flow->readers.items[r]))
            link.kind = SP_LINK_SAME_LAYOUT;
    }
    const bool is_tracked = !sp_interval_is_empty(b->space->owners[v].shared.if_copied);
    if (value->kind == SP_VALUE_PARAMETER) {
        const bool is_cast = value->stored_dtype != value->meta->dtype;
        const sp_copy_mode last = sp_may_hold_parameters(b->space->settings) ? SP_HELD
                                  : b->space->settings->inference            ? SP_COPIED
                                                                             : SP_COPIED_TWICE;
        const sp_options *options = shared_options(b, v, is_cast ? SP_COPIED : SP_NOT_COPIED, last);
        b->space->paths[v].shared = insert_copy(b, &link, SP_PARAMETER_COPY, -1, options);
    } else {
        const sp_options *options = shared_options(b, v, is_tracked ? SP_NOT_COPIED : SP_UNTRACKED,
                                                   is_tracked ? SP_COPIED : SP_UNTRACKED);
        b->space->paths[v].shared = insert_copy(b, &link, SP_COPY, block, options);
    }
}

/* Adds what lies between a value and its next reader. The link still lacks its end. */
static sp_tensor_link lead_to_next_reader(builder *b, int v)
{
    sp_space *space = b->space;
    const sp_value_flow *flow = &space->flow->values[v];
    const int r = b->readers_served[v]++;
    const sp_reader *reader = &flow->readers.items[r];
    const sp_pair_column wanted = wanted_by(b, v, reader);
    add_stored(b, v);
    sp_value_path *path = &space->paths[v];
    sp_tensor_link link = {path->producer, -1, path->produced, wanted.pairs,
                           SP_LINK_ROUTE,  v,  reader};
    if (space->owners[v].is_shared) {
        if (r == 0)
            add_shared_copy(b, link);
        link.from = path->shared;
        link.offered = space->variables.items[path->shared].options->outputs[0];
        if (flow->readers.count == 1 && !b->space->pinned_by_copy[v])
            link.kind = SP_LINK_SAME_PAIR;
    }
    if (writes_in_place(space->graph, reader)) {
        link.kind = SP_LINK_SAME_LAYOUT;
    } else if (!sp_interval_is_empty(space->owners[v].readers[r].if_copied)) {
        insert_copy(b, &link, SP_COPY, reader_block(b, reader),
                    sp_copy_options(b->lists, &wanted, 1, reader->gives_gradient, SP_NOT_COPIED,
                                    SP_COPIED));
        link.kind = SP_LINK_SAME_PAIR;
    }
    return link;
}

static void end_link(builder *b, sp_tensor_link link, int to)
{
    link.to = to;
    const ptrdiff_t r = link.reader - b->space->flow->values[link.value].readers.items;
    b->space->paths[link.value].last_links[r] = add_link(b, link);
}

static void add_node(builder *b, int n)
{
    sp_space *space = b->space;
    const sp_node *node = &space->graph->nodes[n];
    sp_tensor_link *links = SP_NEW(space->arena, sp_tensor_link, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        if (!node->rule->operands[i].meta_only)
            links[i] = lead_to_next_reader(b, node->operands[i]);
    const int block = node->block >= 0 && b->block_is_recomputable[node->block] ? node->block : -1;
    const int variable = add_variable(b, SP_OP, n, block, b->op_options[n]);
    space->op_variables[n] = variable;
    for (int i = 0; i < node->operand_count; i++)
        if (links[i].reader)
            end_link(b, links[i], variable);
    for (int i = 0; i < node->output_count; i++) {
        space->paths[node->outputs[i]].producer = variable;
        space->paths[node->outputs[i]].produced = b->op_options[n]->outputs[i];
    }
}

static void add_results(builder *b)
{
    const sp_graph *graph = b->space->graph;
    for (int i = 0; i < graph->output_count; i++) {
        const int v = graph->outputs[i];
        if (v < 0)
            continue;
        const sp_tensor_link link = lead_to_next_reader(b, v);
        end_link(b, link, add_variable(b, SP_RESULT, v, -1, result_options(b, v)));
    }
    for (int i = 0; i < graph->write_count; i++) {
        const sp_tensor_link link = lead_to_next_reader(b, graph->writes[i].source);
        add_stored(b, graph->writes[i].target);
        end_link(b, link, b->space->paths[graph->writes[i].target].producer);
    }
    /* Those whose values nobody reads. */
    for (int v = 0; v < graph->value_count; v++)
        add_stored(b, v);
}

/* A pin that no strategy gives is reached by a conversion straight after the node. */
static void list_op_options(builder *b, int n)
{
    const sp_node *node = &b->space->graph->nodes[n];
    const char *name = b->space->pinned_strategies ? b->space->pinned_strategies[n] : NULL;
    const sp_options *options = b->op_options[n] =
        sp_op_options(b->lists, n, b->space->pinned, name);
    bool is_given = false;
    for (int o = 0; o < options->count && !is_given; o++) {
        is_given = !name || sp_strategy_keeps_pin(b->space->arena, node->rule,
                                                  &options->strategies[o], name);
        for (int i = 0; i < node->output_count; i++) {
            const sp_placed *pinned = b->space->pinned[node->outputs[i]];
            is_given &= !pinned || options->outputs[i][o].layout == pinned;
        }
    }
    for (int i = 0; i < node->output_count; i++)
        b->space->pinned_by_copy[node->outputs[i]] =
            !is_given && b->space->pinned[node->outputs[i]];
}

const sp_space *sp_build_space(sp_arena *arena, const sp_graph *graph, const sp_mesh *mesh,
                               const sp_plan_settings *settings, const sp_layout *const *pins)
{
    sp_space *space = SP_NEW(arena, sp_space, 1);
    *space = (sp_space){.arena = arena,
                        .graph = graph,
                        .flow = sp_trace_flow(arena, graph),
                        .settings = settings,
                        .network = sp_network_make(&settings->cluster, mesh),
                        .pinned = SP_NEW(arena, const sp_placed *, graph->value_count),
                        .pinned_strategies = sp_pinned_strategies(arena, graph, mesh, settings),
                        .paths = SP_NEW(arena, sp_value_path, graph->value_count),
                        .pinned_by_copy = SP_NEW(arena, bool, graph->value_count),
                        .op_variables = SP_NEW(arena, int, graph->node_count)};
    space->pairs = sp_pair_table_create(arena, &space->network, graph->symbols);
    double work;
    sp_breadth breadth = {.tied_axes =
                              following_axes(arena, space->flow, mesh, settings->is_rough, &work)};
    breadth.exhaustive = settings->random_seed && work < BRIEF_COPY_WORK;
    breadth.splits_attention = settings->graph_version >= 2;
    breadth.attention = settings->attention;
    builder b = {space, sp_option_lists_create(space->pairs, space->flow, breadth),
                 SP_NEW(arena, const sp_options *, graph->node_count),
                 SP_NEW(arena, bool, graph->block_count), SP_NEW(arena, int, graph->value_count)};
    b.lists->data_axis = settings->data_axis;

    for (int v = 0; v < graph->value_count; v++) {
        space->paths[v].shared = -1;
        space->paths[v].last_links = SP_NEW(arena, int, space->flow->values[v].readers.count);
        if (pins[v])
            space->pinned[v] = sp_place(
                space->pairs, sp_layouts_of(space->pairs, &graph->values[v].meta->shape), pins[v]);
    }
    for (int block = 0; block < graph->block_count; block++)
        b.block_is_recomputable[block] = can_be_recomputed(space->flow, block);
    for (int n = 0; n < graph->node_count; n++)
        list_op_options(&b, n);
    space->owners = sp_assign_memory_owners(arena, space->flow, space->pinned_by_copy,
                                            work < BRIEF_COPY_WORK && !settings->is_rough);
    for (int n = 0; n < graph->node_count; n++)
        add_node(&b, n);
    add_results(&b);
    sp_mark_savings(space);
    return space;
}
