/* A mask is taken apart into conditions that must all hold, and each is added to the pattern. One
 * that fits no part of it leaves the whole mask unrecognised. */
#include "daemon/planner/graph/masks.h"

#include "daemon/planner/graph/elements.h"

#include <math.h>

enum { MOST_STEPS = 4096 };
/* Added to a score, it leaves the key no weight at all beside one that is seen. */
static const double HIDDEN = -1e30;

typedef struct recogniser {
    sp_element_reader reader;
    sp_mask_pattern pattern;
    bool hides_finitely; /* so a query that sees no key weighs all alike, and does not give 0 */
    /* The first pass only looks for segments, and goes on past what it does not know. */
    bool is_scouting;
    bool has_positions;
    sp_element positions[2];
} recogniser;

static const sp_meta *meta_of(const recogniser *r, int value)
{
    return sp_build_meta_of(r->reader.builder, value);
}

static const sp_node *made_by(const recogniser *r, const sp_element *element, const char *stems)
{
    return sp_made_by(r->reader.builder, element->value, stems);
}

/* Bands */

/* sign * affine + offset >= 0 */
static bool require_margin(recogniser *r, int sign, const sp_affine *affine, int offset)
{
    sp_symbols *symbols = r->reader.builder->symbols;
    sp_mask_pattern *p = &r->pattern;
    sp_affine margin;
    if (!sp_affine_add(&r->reader, &(sp_affine){.offset = sp_constant(offset)}, sign, affine,
                       &margin))
        return false;
    if (sp_affine_is_never_negative(&r->reader, &margin))
        return true;
    const int64_t *slope = margin.slope, rise = slope[SP_AT_KEY];
    if (slope[SP_AT_BATCH] || slope[SP_AT_HEAD] || slope[SP_AT_ORIGIN] ||
        slope[SP_AT_QUERY] != -rise || (rise != 1 && rise != -1))
        return false;
    if (rise < 0) {
        p->highest =
            p->has_highest ? sp_size_min(symbols, p->highest, margin.offset) : margin.offset;
        p->has_highest = true;
    } else {
        const sp_size lowest = sp_size_sub(symbols, sp_constant(0), margin.offset);
        p->lowest = p->has_lowest ? sp_size_max(symbols, p->lowest, lowest) : lowest;
        p->has_lowest = true;
    }
    return true;
}

/* That the element is one of those that a tril or triu keeps, or else one of the others. */
static bool require_triangle(recogniser *r, const sp_node *node, const sp_element *at, bool kept)
{
    const int rank = meta_of(r, at->value)->shape.rank;
    const sp_affine edge = {.offset = sp_node_argument(node, "diagonal")->integer};
    const int sign = sp_op_is_among(node->op_name, " triu ") ? 1 : -1;
    sp_affine above;
    return sp_affine_add(&r->reader, &at->index[rank - 1], -1, &at->index[rank - 2], &above) &&
           sp_affine_add(&r->reader, &above, -1, &edge, &above) &&
           require_margin(r, kept ? sign : -sign, &above, kept ? 0 : -1);
}

static bool require_order(recogniser *r, const sp_node *node, const sp_element *at, bool truth)
{
    sp_element_reader *reader = &r->reader;
    const int sign = sp_op_is_among(node->op_name, " gt ge ") == truth ? 1 : -1;
    const int offset = sp_op_is_among(node->op_name, " gt lt ") == truth ? -1 : 0;
    sp_affine left, right, difference;
    if (!sp_operand_integer(reader, at, &node->arguments[1], &right))
        return false;
    if (sp_operand_integer(reader, at, &node->arguments[0], &left))
        return sp_affine_add(reader, &left, -1, &right, &difference) &&
               require_margin(r, sign, &difference, offset);
    /* abs(x) <= y is x <= y and -x <= y. */
    sp_element operand;
    if (sign > 0 || !sp_element_operand(reader, at, &node->arguments[0], &operand))
        return false;
    operand = sp_element_source(reader, &operand);
    const sp_node *distance = made_by(r, &operand, " abs ");
    return distance && meta_of(r, operand.value)->dtype == SP_INT64 &&
           sp_operand_integer(reader, &operand, distance->arguments, &left) &&
           sp_affine_add(reader, &right, -1, &left, &difference) &&
           require_margin(r, 1, &difference, offset) &&
           sp_affine_add(reader, &right, 1, &left, &difference) &&
           require_margin(r, 1, &difference, offset);
}

/* Vectors */

/* Whether it is element [batch, variable] of a tensor that has one for each key, but for
 * dimensions of size 1. The batch may be missing. */
static bool is_of_vector(const recogniser *r, const sp_element *element, sp_index_variable variable)
{
    const sp_shape *shape = &meta_of(r, element->value)->shape;
    int found = 0;
    for (int d = shape->rank - 1; d >= 0; d--) {
        if (sp_size_same(shape->dim[d], sp_constant(1)))
            continue;
        if (found > 1 || !sp_affine_is(&element->index[d], found ? SP_AT_BATCH : variable) ||
            !sp_size_same(shape->dim[d], r->reader.extent[found ? SP_AT_BATCH : SP_AT_KEY]))
            return false;
        found++;
    }
    return found > 0;
}

static bool require_key(recogniser *r, const sp_element *at, bool truth)
{
    sp_mask_pattern *p = &r->pattern;
    if (!is_of_vector(r, at, SP_AT_KEY) ||
        (p->keys >= 0 && (p->keys != at->value || p->keys_inverted == truth)))
        return false;
    p->keys = at->value;
    p->keys_inverted = !truth;
    return true;
}

static bool is_number(const sp_argument *argument, int64_t number)
{
    return argument->kind == SP_ARG_INT && sp_size_same(argument->integer, sp_constant(number));
}

/* The x of `(x.diff(prepend=...) != 1).cumsum(-1)`, or -1. That counts the places where x does not
 * go up by one, so between two elements with one count, x goes up as the index does. */
static int positions_behind(const recogniser *r, int segments)
{
    const sp_graph_builder *builder = r->reader.builder;
    const sp_meta *meta = meta_of(r, segments);
    const int rank = meta->shape.rank;
    const sp_node *count = sp_made_by(builder, segments, " cumsum ");
    const sp_node *jump = count ? sp_made_by(builder, count->operands[0], " ne ") : NULL;
    if (!jump || !is_number(&jump->arguments[1], 1))
        return -1;
    const sp_node *step = sp_made_by(builder, jump->operands[0], " diff ");
    const bool matches = step && meta->dtype == SP_INT64 &&
                         sp_size_same(meta->shape.dim[rank - 1], r->reader.extent[SP_AT_KEY]) &&
                         sp_named_dim(sp_node_argument(count, "dim"), rank) == rank - 1 &&
                         sp_named_dim(sp_node_argument(step, "dim"), rank) == rank - 1 &&
                         is_number(sp_node_argument(step, "n"), 1) &&
                         sp_node_argument(step, "append")->kind == SP_ARG_NONE &&
                         meta_of(r, step->outputs[0])->dtype == SP_INT64 &&
                         sp_meta_same_type(meta_of(r, step->operands[0]), meta);
    return matches ? step->operands[0] : -1;
}

/* `ends` are the query's and the key's element of one vector. */
static bool require_one_segment(recogniser *r, const sp_element *ends)
{
    const int positions = positions_behind(r, ends[0].value);
    sp_element at[2] = {ends[0], ends[1]};
    for (int e = 0; e < 2 && positions >= 0; e++) {
        at[e].value = positions;
        at[e] = sp_element_source(&r->reader, &at[e]);
    }
    sp_affine position;
    if (positions >= 0 && sp_element_integer(&r->reader, &at[1], &position) &&
        !position.slope[SP_AT_ORIGIN] && position.slope[SP_AT_KEY] == 1)
        return true;
    if (r->pattern.segments >= 0 && r->pattern.segments != ends[0].value)
        return false;
    r->pattern.segments = ends[0].value;
    if (r->is_scouting && positions >= 0) {
        r->has_positions = true;
        r->positions[0] = at[0];
        r->positions[1] = at[1];
    }
    return true;
}

static bool require_equal(recogniser *r, const sp_node *node, const sp_element *at)
{
    sp_element sides[2];
    for (int s = 0; s < 2; s++) {
        if (!sp_element_operand(&r->reader, at, &node->arguments[s], &sides[s]))
            return false;
        sides[s] = sp_element_source(&r->reader, &sides[s]);
    }
    const int query = is_of_vector(r, &sides[0], SP_AT_QUERY) ? 0 : 1;
    return sides[0].value == sides[1].value &&
           sp_dtype_class_of(meta_of(r, sides[0].value)->dtype) < SP_FLOATING &&
           sp_size_same(r->reader.extent[SP_AT_QUERY], r->reader.extent[SP_AT_KEY]) &&
           is_of_vector(r, &sides[query], SP_AT_QUERY) &&
           is_of_vector(r, &sides[!query], SP_AT_KEY) &&
           require_one_segment(r, (sp_element[]){sides[query], sides[!query]});
}

/* Conditions */

static bool require(recogniser *r, const sp_element *element, bool truth);

static bool require_operand(recogniser *r, const sp_element *result, const sp_argument *argument,
                            bool truth)
{
    sp_element operand;
    return sp_element_operand(&r->reader, result, argument, &operand) &&
           require(r, &operand, truth);
}

static bool is_filled_with(recogniser *r, const sp_element *result, const sp_argument *argument,
                           double number)
{
    double fill;
    return sp_operand_fill(&r->reader, result, argument, &fill) && fill == number;
}

static bool require_by_op(recogniser *r, const sp_node *node, const sp_element *at, bool truth)
{
    const char *op = node->op_name;
    const sp_argument *first = &node->arguments[0], *second = &node->arguments[1];
    const bool is_bool = meta_of(r, at->value)->dtype == SP_BOOL;
    if (sp_op_is_among(op, " tril triu "))
        return (truth ? require_operand(r, at, first, true) : is_filled_with(r, at, first, 1)) &&
               require_triangle(r, node, at, truth);
    if (sp_node_is_cast(node))
        return (is_bool || meta_of(r, node->operands[0])->dtype == SP_BOOL) &&
               require_operand(r, at, first, truth);
    if (!is_bool)
        return false;
    if (sp_op_is_among(op, " logical_not bitwise_not "))
        return require_operand(r, at, first, !truth);
    if (sp_op_is_among(op, truth ? " logical_and bitwise_and __and__ mul "
                                 : " logical_or bitwise_or __or__ "))
        return require_operand(r, at, first, truth) && require_operand(r, at, second, truth);
    if (sp_op_is_among(op, " masked_fill "))
        return is_filled_with(r, at, &node->arguments[2], !truth) &&
               require_operand(r, at, first, truth) && require_operand(r, at, second, false);
    if (sp_op_is_among(op, " lt le gt ge "))
        return require_order(r, node, at, truth);
    if (!sp_op_is_among(op, " eq ne "))
        return false;
    const bool wants_equal = sp_op_is_among(op, " eq ") == truth;
    if (is_filled_with(r, at, second, 0))
        return require_operand(r, at, first, !wants_equal);
    return wants_equal && require_equal(r, node, at);
}

/* That the element is other than 0, or else that it is 0. */
static bool require(recogniser *r, const sp_element *element, bool truth)
{
    const sp_element at = sp_element_source(&r->reader, element);
    const sp_node *node = sp_maker_of(r->reader.builder, at.value);
    double fill;
    if (sp_element_fill(&r->reader, &at, &fill) && fill == truth)
        return true;
    if (!sp_reader_enter(&r->reader))
        return false;
    const sp_mask_pattern before = r->pattern;
    bool known = node && require_by_op(r, node, &at, truth);
    /* Unless it is known to hide nothing, a vector is taken as it is. */
    if (is_of_vector(r, &at, SP_AT_KEY) && (!known || r->pattern.keys != before.keys)) {
        r->pattern = before;
        known = require_key(r, &at, truth);
    }
    return sp_reader_leave(&r->reader, known || r->is_scouting);
}

/* Masks that are added to the scores */

static bool hides(recogniser *r, const sp_element *result, const sp_argument *argument)
{
    double fill;
    sp_element operand;
    if (!sp_operand_fill(&r->reader, result, argument, &fill) || !(fill <= HIDDEN) ||
        (sp_element_operand(&r->reader, result, argument, &operand) &&
         sp_dtype_class_of(meta_of(r, operand.value)->dtype) != SP_FLOATING))
        return false;
    r->hides_finitely |= isfinite(fill) != 0;
    return true;
}

static bool require_zero(recogniser *r, const sp_element *element);

static bool require_zero_operand(recogniser *r, const sp_element *result,
                                 const sp_argument *argument)
{
    sp_element operand;
    return is_filled_with(r, result, argument, 0) ||
           (sp_element_operand(&r->reader, result, argument, &operand) &&
            require_zero(r, &operand));
}

/* Of where(condition, then, otherwise). */
static bool require_zero_of_choice(recogniser *r, const sp_element *at,
                                   const sp_argument *condition, const sp_argument *then,
                                   const sp_argument *otherwise)
{
    if (hides(r, at, otherwise))
        return require_operand(r, at, condition, true) && require_zero_operand(r, at, then);
    return hides(r, at, then) && require_operand(r, at, condition, false) &&
           require_zero_operand(r, at, otherwise);
}

static bool require_zero_by_op(recogniser *r, const sp_node *node, const sp_element *at)
{
    const sp_argument *arguments = node->arguments;
    if (sp_node_is_cast(node))
        return require_zero_operand(r, at, &arguments[0]);
    if (sp_op_is_among(node->op_name, " tril triu "))
        return hides(r, at, &arguments[0]) && require_triangle(r, node, at, false);
    if (sp_op_is_among(node->op_name, " masked_fill "))
        return require_zero_of_choice(r, at, &arguments[1], &arguments[2], &arguments[0]);
    if (sp_op_is_among(node->op_name, " where "))
        return require_zero_of_choice(r, at, &arguments[0], &arguments[1], &arguments[2]);
    return sp_op_is_among(node->op_name, " add ") &&
           is_number(sp_node_argument(node, "alpha"), 1) &&
           require_zero_operand(r, at, &arguments[0]) && require_zero_operand(r, at, &arguments[1]);
}

/* That the element is 0, where it is known to hide its key otherwise. */
static bool require_zero(recogniser *r, const sp_element *element)
{
    const sp_element at = sp_element_source(&r->reader, element);
    const sp_node *node = sp_maker_of(r->reader.builder, at.value);
    double fill;
    if (sp_element_fill(&r->reader, &at, &fill))
        return fill == 0;
    return node && sp_dtype_class_of(meta_of(r, at.value)->dtype) == SP_FLOATING &&
           sp_reader_enter(&r->reader) &&
           sp_reader_leave(&r->reader, require_zero_by_op(r, node, &at));
}

static bool each_query_sees_itself(const recogniser *r)
{
    const sp_mask_pattern *p = &r->pattern;
    const sp_size *extent = r->reader.extent;
    const sp_size spare_keys =
        sp_size_sub(r->reader.builder->symbols, extent[SP_AT_KEY], extent[SP_AT_QUERY]);
    return p->keys < 0 && sp_size_range(spare_keys).low >= 0 &&
           (!p->has_lowest || sp_size_range(p->lowest).high <= 0) &&
           (!p->has_highest || sp_size_range(p->highest).low >= 0);
}

static bool read_mask(recogniser *r, const sp_element *mask)
{
    r->pattern = (sp_mask_pattern){.keys = -1, .segments = -1};
    r->reader.steps_left = MOST_STEPS;
    return meta_of(r, mask->value)->dtype == SP_BOOL ? require(r, mask, true)
                                                     : require_zero(r, mask);
}

bool sp_recognise_mask(const sp_graph_builder *builder, int mask, const sp_shape *scores,
                       bool has_sinks, sp_mask_pattern *pattern)
{
    recogniser r = {.reader = {builder}, .is_scouting = true};
    sp_affine index[SP_AT_ORIGIN] = {0};
    for (int v = 0; v < SP_AT_ORIGIN; v++) {
        r.reader.extent[v] = scores->dim[v];
        index[v].slope[v] = 1;
    }
    sp_element element;
    if (!sp_element_broadcast(&r.reader, mask, scores, index, &element) || !read_mask(&r, &element))
        return false;
    /* Where query and key are in different segments, the other conditions do not matter. */
    const int segments = r.pattern.segments;
    r.reader.positions = r.has_positions ? r.positions : NULL;
    r.is_scouting = false;
    if (!read_mask(&r, &element) || (r.has_positions && r.pattern.segments != segments) ||
        (r.hides_finitely && !has_sinks && !each_query_sees_itself(&r)))
        return false;
    *pattern = r.pattern;
    return true;
}

/* A bias that is learnt has to be dense. */
static const sp_meta *large_mask_of(const sp_graph *graph, const sp_node *node)
{
    enum { LARGE_ELEMENTS = 4096 * 4096 };
    const sp_argument *argument = node->op ? sp_node_argument(node, "attn_mask") : NULL;
    if (!argument || argument->kind != SP_ARG_TENSOR)
        return NULL;
    const sp_meta *mask = graph->values[node->operands[argument->operand]].meta;
    const sp_size *end = mask->shape.dim + mask->shape.rank;
    const bool is_large = mask->shape.rank > 1 && end[-2].value > 1 &&
                          end[-2].value * end[-1].value >= LARGE_ELEMENTS;
    return is_large && !mask->requires_grad ? mask : NULL;
}

const char *sp_dense_mask_warning(sp_arena *arena, const sp_graph *graph)
{
    for (const sp_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        const sp_meta *mask = large_mask_of(graph, node);
        if (mask)
            return sp_format(arena,
                             "%s keeps its dense mask, %s, which is slow and takes much memory; "
                             "docs/attention.md lists the masks that are recognised",
                             sp_node_label(arena, node), sp_meta_text(arena, graph->symbols, mask));
    }
    return NULL;
}
