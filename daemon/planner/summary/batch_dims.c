#include "daemon/planner/summary/batch_dims.h"

#include "base/checked.h"

/* The factor that the batch starts in, or -1. `*outer` becomes what lies before it in there. */
static int factor_at(const sp_rule *rule, const sp_dim_factors *dim, int64_t *outer)
{
    for (int i = 0; i < dim->count; i++) {
        const int64_t size = rule->factors[dim->factor[i]].size.value;
        if (*outer < size)
            return dim->factor[i];
        if (size < 1 || *outer % size)
            return -1;
        *outer /= size;
    }
    return -1;
}

static sp_batch_place place_of_factor(const sp_rule *rule, const sp_rule_tensor *tensor, int factor,
                                      int64_t outer)
{
    for (int d = 0; d < tensor->rank; d++) {
        int64_t before = outer;
        for (int i = 0; i < tensor->dim[d].count; i++) {
            if (tensor->dim[d].factor[i] == factor)
                return (sp_batch_place){.is_known = true, .dim = d, .outer = before};
            before = sp_saturating_mul(before, rule->factors[tensor->dim[d].factor[i]].size.value);
        }
    }
    return (sp_batch_place){0};
}

static void follow_node(const sp_node *node, sp_batch_place *places)
{
    const sp_rule *rule = node->rule;
    for (int i = 0; i < node->operand_count; i++) {
        sp_batch_place from = places[node->operands[i]];
        if (!from.is_known || from.dim >= rule->operands[i].rank)
            continue;
        const int factor = factor_at(rule, &rule->operands[i].dim[from.dim], &from.outer);
        for (int o = 0; o < node->output_count && factor >= 0; o++)
            if (!places[node->outputs[o]].is_known)
                places[node->outputs[o]] =
                    place_of_factor(rule, &rule->outputs[o], factor, from.outer);
    }
}

const sp_batch_place *sp_find_batch_places(sp_arena *arena, const sp_graph *graph, int64_t rows)
{
    sp_batch_place *places = SP_NEW(arena, sp_batch_place, graph->value_count);
    for (int v = 0; v < graph->value_count && rows > 1; v++) {
        const sp_shape *shape = &graph->values[v].meta->shape;
        if (graph->values[v].kind == SP_VALUE_INPUT && shape->rank &&
            shape->dim[0].value % rows == 0)
            places[v] = (sp_batch_place){.is_known = true, .outer = 1};
    }
    for (int n = 0; n < graph->node_count; n++)
        follow_node(&graph->nodes[n], places);
    return places;
}

bool sp_splits_batch(const sp_layout *layout, int axis, const sp_mesh *mesh, sp_batch_place place,
                     int64_t rows)
{
    const sp_placement *split = &layout->axis[axis];
    int64_t pieces_before = split->outer;
    SP_EACH_AXIS (other, sp_layout_factor_axes(layout, axis))
        if (layout->axis[other].order < split->order)
            pieces_before = sp_saturating_mul(pieces_before, mesh->size[other]);
    return split->dim == place.dim && pieces_before >= place.outer &&
           pieces_before < sp_saturating_mul(place.outer, rows);
}
