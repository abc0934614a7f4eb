#include "daemon/planner/meta/walk.h"

#include "base/intern.h"
#include "base/text.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/shard/strategy/layout_pair.h"
#include "daemon/planner/shard/strategy/propagate.h"

#include <string.h>

/* What a node gives. Nodes that are alike, on operands that are alike, share one. */
typedef struct sp_meta_walk_step {
    const sp_rule *rule;
    const sp_meta *outputs;
    sp_propagated layouts; /* zeroed where all are whole */
} step;

static const sp_layout whole;

sp_meta_walk sp_meta_walk_start(sp_arena *arena, const sp_part *part)
{
    const sp_graph *graph = part->graph;
    sp_meta_walk walk = {arena, *part, NULL, SP_NEW(arena, const sp_meta *, graph->value_count),
                         SP_NEW(arena, const sp_layout *, graph->value_count)};
    walk.steps = SP_NEW(arena, const step *, graph->node_count);
    for (int v = 0; v < graph->value_count; v++) {
        walk.metas[v] = graph->values[v].meta;
        walk.layouts[v] = &whole;
    }
    return walk;
}

static bool has_other_operands(const sp_meta_walk *walk, const sp_node *node)
{
    for (int i = 0; i < node->operand_count; i++) {
        const sp_meta *now = walk->metas[node->operands[i]];
        const sp_meta *built = walk->part.graph->values[node->operands[i]].meta;
        if (now != built &&
            (!sp_meta_same_type(now, built) || now->requires_grad != built->requires_grad))
            return true;
    }
    return false;
}

static bool is_distributed(const sp_meta_walk *walk, const sp_node *node)
{
    for (int i = 0; walk->mesh && i < node->operand_count; i++)
        if (!sp_layout_equal(walk->layouts[node->operands[i]], &whole))
            return true;
    return false;
}

static bool infer_anew(sp_meta_walk *walk, const sp_node *node, const sp_meta **operands,
                       step *made, sp_error *error)
{
    const sp_call call = {node->op, node->argument_count, node->operand_count, node->arguments,
                          operands, node->grad_enabled};
    sp_inferred inferred;
    if (!node->op)
        return sp_fail(error, SP_UNSUPPORTED,
                       "the op %s has no rule, and its recorded meta is for other operands; send a "
                       "rule",
                       node->op_name);
    if (!sp_op_infer(walk->arena, walk->part.graph->symbols, &call, &inferred, error))
        return false;
    *made = (step){inferred.rule, inferred.outputs};
    return inferred.output_count == node->output_count ||
           sp_fail(error, SP_INVALID, "it now gives %d tensors, but the graph takes %d",
                   inferred.output_count, node->output_count);
}

static const step *make_step(sp_meta_walk *walk, const sp_node *node, sp_error *error)
{
    const sp_meta **operands = SP_NEW(walk->arena, const sp_meta *, node->operand_count);
    sp_layout *given = SP_NEW(walk->arena, sp_layout, node->operand_count);
    for (int i = 0; i < node->operand_count; i++) {
        operands[i] = walk->metas[node->operands[i]];
        given[i] = *walk->layouts[node->operands[i]];
    }
    sp_meta *outputs = SP_NEW(walk->arena, sp_meta, node->output_count);
    for (int i = 0; i < node->output_count; i++)
        outputs[i] = *walk->metas[node->outputs[i]];
    step *made = SP_NEW(walk->arena, step, 1);
    *made = (step){node->rule, outputs};
    if (has_other_operands(walk, node) && !infer_anew(walk, node, operands, made, error))
        return NULL;
    if (is_distributed(walk, node))
        made->layouts =
            sp_propagate(walk->arena, walk->mesh, made->rule, operands, made->outputs, given);
    return made;
}

static void write_key(const sp_meta_walk *walk, const sp_node *node, sp_text *key)
{
    key->length = 0;
    sp_text_append(key, &node->signature, sizeof node->signature);
    for (int i = 0; i < node->operand_count; i++) {
        const sp_meta *meta = walk->metas[node->operands[i]];
        const int head[] = {meta->shape.rank, meta->dtype, meta->requires_grad};
        sp_text_append(key, head, sizeof head);
        sp_text_append(key, meta->shape.dim, (size_t)meta->shape.rank * sizeof(sp_size));
        sp_text_append(key, walk->layouts[node->operands[i]], sizeof(sp_layout));
    }
}

static void take_step(sp_meta_walk *walk, int n, const step *taken)
{
    const sp_node *node = &walk->part.graph->nodes[n];
    const bool inferred_anew = taken->rule != node->rule;
    walk->steps[n] = taken;
    for (int i = 0; inferred_anew && i < node->output_count; i++)
        walk->metas[node->outputs[i]] = &taken->outputs[i];
    for (int i = 0; taken->layouts.outputs && i < node->output_count; i++)
        walk->layouts[node->outputs[i]] = &taken->layouts.outputs[i];
    for (int i = 0; taken->layouts.needs_redistribution && i < node->operand_count; i++)
        if (!sp_layout_equal(walk->layouts[node->operands[i]], &taken->layouts.operands[i]))
            *SP_PUSH(walk->arena, &walk->needed) =
                (sp_needed_layout){n, i, &taken->layouts.operands[i]};
}

bool sp_meta_walk_run(sp_meta_walk *walk, const sp_stop *stop, sp_error *error)
{
    sp_intern_table steps = {walk->arena};
    sp_text key = {walk->arena};
    for (int at = 0; at < walk->part.nodes.count; at++) {
        const int n = walk->part.nodes.items[at];
        const sp_node *node = &walk->part.graph->nodes[n];
        if (!has_other_operands(walk, node) && !is_distributed(walk, node))
            continue;
        if (sp_stop_cancelled(stop))
            return sp_fail(error, SP_CANCELLED, "cancelled");
        write_key(walk, node, &key);
        void **known = sp_intern_value(&steps, key.bytes, key.length);
        const int symbol_count = sp_symbol_count(walk->part.graph->symbols);
        const step *taken = *known ? *known : make_step(walk, node, error);
        if (!taken)
            return sp_fail_in(error, "%s", sp_node_label(walk->arena, node));
        /* Two calls of nonzero have two sizes, however alike they are. */
        if (sp_symbol_count(walk->part.graph->symbols) == symbol_count)
            *known = (void *)taken;
        take_step(walk, n, taken);
    }
    return true;
}

/* A gradient is split as its tensor is. It is partial where any of its terms is. */
static void add_gradient(const sp_meta_walk *walk, const sp_layout **gradients, int value,
                         const sp_layout *term)
{
    if (!walk->metas[value]->requires_grad)
        return;
    if (!walk->mesh) {
        gradients[value] = &whole;
        return;
    }
    sp_layout *sum = (sp_layout *)gradients[value];
    if (!sum) {
        gradients[value] = sum = sp_copy(walk->arena, walk->layouts[value], 1, sizeof *sum);
        SP_EACH_AXIS (axis, sp_layout_axes(sum, SP_PARTIAL))
            sum->axis[axis] = whole.axis[axis];
    }
    SP_EACH_AXIS (axis, sp_layout_axes(term, SP_PARTIAL) & ~sp_layout_axes(sum, SP_SPLIT))
        sum->axis[axis] = term->axis[axis];
}

const sp_layout **sp_meta_walk_gradients(const sp_meta_walk *walk)
{
    const sp_part *part = &walk->part;
    const sp_layout **gradients = SP_NEW(walk->arena, const sp_layout *, part->graph->value_count);
    for (int i = 0; i < part->outputs.count; i++)
        add_gradient(walk, gradients, part->outputs.items[i], &whole);
    for (int at = part->nodes.count - 1; at >= 0; at--) {
        const sp_node *node = &part->graph->nodes[part->nodes.items[at]];
        const step *taken = walk->steps[part->nodes.items[at]];
        const sp_rule *rule = taken ? taken->rule : node->rule;
        const sp_layout *terms = taken ? taken->layouts.operand_gradients : NULL;
        bool reached = false;
        for (int i = 0; i < node->output_count; i++)
            reached |= gradients[node->outputs[i]] != NULL;
        for (int i = 0; reached && i < node->operand_count; i++)
            if (!rule->operands[i].no_gradient && !rule->operands[i].meta_only)
                add_gradient(walk, gradients, node->operands[i], terms ? &terms[i] : &whole);
    }
    return gradients;
}

/* The devices that share a dimension evenly by plain splits, or 0. */
static int even_parts(const sp_mesh *mesh, const sp_layout *layout, int dim, int64_t size)
{
    int axes[SP_MAX_AXES], parts = 1;
    if (layout->section_count && layout->section_dim == dim)
        return 0;
    for (int i = sp_layout_dim_axes(layout, dim, axes) - 1; i >= 0; i--) {
        if (layout->axis[axes[i]].outer != 1 || layout->axis[axes[i]].inner != 1)
            return 0;
        parts *= mesh->size[axes[i]];
    }
    return size % parts ? 0 : parts;
}

sp_shape sp_meta_walk_local_shape(const sp_meta_walk *walk, const sp_meta *meta,
                                  const sp_layout *layout)
{
    sp_symbols *symbols = walk->part.graph->symbols;
    const sp_extents shape = sp_extents_of(&meta->shape);
    const sp_extents at_hints = sp_layout_local_shape(layout, &shape, walk->mesh);
    sp_shape local = {shape.rank};
    for (int dim = 0; dim < shape.rank; dim++) {
        const sp_size size = meta->shape.dim[dim];
        const sp_size parts = sp_constant(even_parts(walk->mesh, layout, dim, size.value));
        local.dim[dim] = sp_constant(at_hints.size[dim]);
        if (size.expr && parts.value && sp_size_divides(symbols, parts, size))
            local.dim[dim] = sp_size_floordiv(symbols, size, parts);
        else
            sp_size_fix_symbols(symbols, size); /* the layout itself spells sizes */
    }
    return local;
}
