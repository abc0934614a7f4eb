#include "daemon/planner/graph/elements.h"

#include "base/checked.h"

#include <stdlib.h>
#include <string.h>

/* With slopes and offsets this small, no index of a tensor that fits a machine overflows. */
enum { DEEPEST = 48, STEEPEST = 1 << 12 };
static const int64_t FARTHEST = (int64_t)1 << 40;

const sp_node *sp_maker_of(const sp_graph_builder *builder, int value)
{
    const int producer = builder->values.items[value].value.producer;
    const sp_node *node = producer < 0 ? NULL : &builder->nodes.items[producer];
    return node && node->op && !node->user_rule && node->output_count == 1 ? node : NULL;
}

const sp_node *sp_made_by(const sp_graph_builder *builder, int value, const char *stems)
{
    const sp_node *node = sp_maker_of(builder, value);
    return node && sp_op_is_among(node->op_name, stems) ? node : NULL;
}

const sp_argument *sp_node_argument(const sp_node *node, const char *name)
{
    static const sp_argument none = {.kind = SP_ARG_NONE};
    for (int i = 0; i < node->argument_count; i++)
        if (node->arguments[i].name && strcmp(node->arguments[i].name, name) == 0)
            return &node->arguments[i];
    return &none;
}

static bool is_constant(const sp_argument *argument)
{
    return argument->kind == SP_ARG_INT && !argument->integer.expr;
}

int sp_named_dim(const sp_argument *argument, int rank)
{
    if (!is_constant(argument) || argument->integer.value < -rank ||
        argument->integer.value >= rank)
        return -1;
    return (int)(argument->integer.value + rank) % rank;
}

int sp_dim_before_permuting(const sp_node *node, int rank, int dim)
{
    if (sp_op_is_among(node->op_name, " permute "))
        return sp_named_dim(&sp_node_argument(node, "dims")->list.items[dim], rank);
    if (sp_op_is_among(node->op_name, " t "))
        return rank - 1 - dim;
    const int first = sp_named_dim(sp_node_argument(node, "dim0"), rank);
    const int second = sp_named_dim(sp_node_argument(node, "dim1"), rank);
    if (!sp_op_is_among(node->op_name, " transpose ") || first < 0 || second < 0)
        return -1;
    return dim == first ? second : dim == second ? first : dim;
}

bool sp_node_is_cast(const sp_node *node)
{
    return sp_op_is_among(node->op_name, " to _to_copy type_as ");
}

/* Affine functions */

static bool has_slopes(const sp_affine *affine)
{
    return memcmp(affine->slope, (int64_t[SP_INDEX_VARIABLES]){0}, sizeof affine->slope) != 0;
}

static bool affine_same(const sp_affine *a, const sp_affine *b)
{
    return memcmp(a->slope, b->slope, sizeof a->slope) == 0 && sp_size_same(a->offset, b->offset);
}

bool sp_affine_is(const sp_affine *affine, sp_index_variable variable)
{
    sp_affine plain = {0};
    plain.slope[variable] = 1;
    return affine_same(affine, &plain);
}

static bool is_near(int64_t value)
{
    return value > -FARTHEST && value < FARTHEST;
}

bool sp_affine_add(const sp_element_reader *reader, const sp_affine *a, int64_t scale,
                   const sp_affine *b, sp_affine *sum)
{
    sp_symbols *symbols = reader->builder->symbols;
    if (scale < -STEEPEST || scale > STEEPEST || !is_near(a->offset.value) ||
        !is_near(b->offset.value))
        return false;
    sp_affine made = {.offset = sp_size_add(symbols, a->offset,
                                            sp_size_mul(symbols, sp_constant(scale), b->offset))};
    bool fits = !sp_symbols_take_overflow(symbols);
    for (int v = 0; v < SP_INDEX_VARIABLES; v++) {
        made.slope[v] = a->slope[v] + scale * b->slope[v];
        fits = fits && llabs(made.slope[v]) <= STEEPEST;
    }
    if (fits)
        *sum = made;
    return fits;
}

bool sp_affine_is_never_negative(const sp_element_reader *reader, const sp_affine *affine)
{
    sp_affine least = {.offset = affine->offset};
    for (int v = 0; v < SP_AT_ORIGIN; v++) {
        const sp_affine last = {
            .offset = sp_size_sub(reader->builder->symbols, reader->extent[v], sp_constant(1))};
        if (affine->slope[v] < 0 && !sp_affine_add(reader, &least, affine->slope[v], &last, &least))
            return false;
    }
    return !affine->slope[SP_AT_ORIGIN] && sp_size_range(least.offset).low >= 0;
}

/* first <= affine < end */
static bool lies_in(const sp_element_reader *reader, const sp_affine *affine, sp_size first,
                    sp_size end)
{
    sp_affine above, below;
    return sp_affine_add(reader, affine, -1, &(sp_affine){.offset = first}, &above) &&
           sp_affine_add(reader, &(sp_affine){.offset = end}, -1, affine, &below) &&
           sp_affine_add(reader, &below, -1, &(sp_affine){.offset = sp_constant(1)}, &below) &&
           sp_affine_is_never_negative(reader, &above) &&
           sp_affine_is_never_negative(reader, &below);
}

/* Places */

bool sp_reader_enter(sp_element_reader *reader)
{
    if (reader->steps_left <= 0 || reader->depth >= DEEPEST)
        return false;
    reader->steps_left--;
    reader->depth++;
    return true;
}

bool sp_reader_leave(sp_element_reader *reader, bool result)
{
    reader->depth--;
    return result;
}

static const sp_meta *meta_of(const sp_element_reader *reader, int value)
{
    return sp_build_meta_of(reader->builder, value);
}

static bool is_one(sp_size size)
{
    return sp_size_same(size, sp_constant(1));
}

bool sp_element_broadcast(const sp_element_reader *reader, int value, const sp_shape *shape,
                          const sp_affine *index, sp_element *element)
{
    const sp_shape *own = &meta_of(reader, value)->shape;
    const int added = shape->rank - own->rank;
    sp_element found = {value};
    if (added < 0)
        return false;
    for (int d = 0; d < own->rank; d++) {
        const sp_size size = own->dim[d], whole = shape->dim[d + added];
        if (is_one(size))
            continue;
        /* Where two sizes other than 1 meet, the op's rule has guarded that they are equal. */
        if (!sp_size_same(size, whole) && (size.value != whole.value || size.value == 1))
            return false;
        found.index[d] = index[d + added];
    }
    *element = found;
    return true;
}

bool sp_element_operand(const sp_element_reader *reader, const sp_element *result,
                        const sp_argument *argument, sp_element *element)
{
    return argument->kind == SP_ARG_TENSOR &&
           sp_element_broadcast(
               reader, sp_maker_of(reader->builder, result->value)->operands[argument->operand],
               &meta_of(reader, result->value)->shape, result->index, element);
}

static bool only_broadcasts(const sp_shape *shape, const sp_shape *before)
{
    for (int d = 0; d < before->rank; d++)
        if (!is_one(before->dim[d]) &&
            !sp_size_same(before->dim[d], shape->dim[d + shape->rank - before->rank]))
            return false;
    return true;
}

/* Only one that adds or drops dimensions of size 1. */
static bool undo_reshape(const sp_shape *shape, const sp_shape *before, const sp_affine *index,
                         sp_element *source)
{
    int d = 0;
    for (int b = 0; b < before->rank; b++) {
        if (is_one(before->dim[b]))
            continue;
        while (d < shape->rank && is_one(shape->dim[d]))
            d++;
        if (d == shape->rank || !sp_size_same(shape->dim[d], before->dim[b]))
            return false;
        source->index[b] = index[d++];
    }
    return true;
}

static bool undo_permute(const sp_node *node, int rank, const sp_affine *index, sp_element *source)
{
    for (int d = 0; d < rank; d++) {
        const int before = sp_dim_before_permuting(node, rank, d);
        if (before < 0)
            return false;
        source->index[before] = index[d];
    }
    return true;
}

static bool undo_slice(const sp_element_reader *reader, const sp_node *node, const sp_shape *before,
                       const sp_affine *index, sp_element *source)
{
    const sp_argument *given = sp_node_argument(node, "start");
    const sp_argument *step = sp_node_argument(node, "step");
    const int dim = sp_named_dim(sp_node_argument(node, "dim"), before->rank);
    if (dim < 0 || (given->kind != SP_ARG_INT && given->kind != SP_ARG_NONE) ||
        (step->kind != SP_ARG_NONE && !is_constant(step)))
        return false;
    sp_affine start = {.offset = given->kind == SP_ARG_INT ? given->integer : sp_constant(0)};
    if (sp_size_range(start.offset).high < 0 &&
        !sp_affine_add(reader, &start, 1, &(sp_affine){.offset = before->dim[dim]}, &start))
        return false;
    memcpy(source->index, index, sizeof source->index);
    return sp_affine_is_never_negative(reader, &start) &&
           sp_affine_add(reader, &start, is_constant(step) ? step->integer.value : 1, &index[dim],
                         &source->index[dim]);
}

/* Only x[i, j, ...] with an index for every dimension, none of them negative. */
static bool undo_lookup(sp_element_reader *reader, const sp_node *node, const sp_element *result,
                        sp_element *source)
{
    const sp_shape *table = &meta_of(reader, source->value)->shape;
    const sp_argument *indices = sp_node_argument(node, "indices");
    bool known = indices->kind == SP_ARG_LIST && indices->list.count == table->rank;
    for (int d = 0; known && d < table->rank; d++)
        known = indices->list.items[d].kind == SP_ARG_TENSOR &&
                sp_operand_integer(reader, result, &indices->list.items[d], &source->index[d]) &&
                lies_in(reader, &source->index[d], sp_constant(0), table->dim[d]);
    return known;
}

static bool step_back(sp_element_reader *reader, const sp_element *result, sp_element *source)
{
    const sp_node *node = sp_maker_of(reader->builder, result->value);
    if (!node || !node->operand_count || node->arguments[0].kind != SP_ARG_TENSOR)
        return false;
    const sp_meta *meta = meta_of(reader, result->value);
    const sp_meta *before = meta_of(reader, node->operands[0]);
    const char *op = node->op_name;
    *source = (sp_element){node->operands[0]};
    if (before->dtype != meta->dtype)
        return false;
    if (sp_node_is_cast(node) ||
        sp_op_is_among(op, " expand expand_as broadcast_to alias clone contiguous detach ") ||
        (sp_op_is_among(op, " repeat ") && only_broadcasts(&meta->shape, &before->shape)))
        return sp_element_operand(reader, result, node->arguments, source);
    if (sp_op_is_among(op, " unsqueeze squeeze view reshape _unsafe_view "))
        return undo_reshape(&meta->shape, &before->shape, result->index, source);
    if (sp_op_is_among(op, " transpose permute t "))
        return undo_permute(node, meta->shape.rank, result->index, source);
    if (sp_op_is_among(op, " slice narrow "))
        return undo_slice(reader, node, &before->shape, result->index, source);
    return sp_op_is_among(op, " index ") && undo_lookup(reader, node, result, source);
}

sp_element sp_element_source(sp_element_reader *reader, const sp_element *element)
{
    sp_element found = *element, earlier;
    while (sp_reader_enter(reader) && sp_reader_leave(reader, step_back(reader, &found, &earlier)))
        found = earlier;
    return found;
}

bool sp_elements_same(const sp_element_reader *reader, const sp_element *a, const sp_element *b)
{
    bool same = a->value == b->value;
    for (int d = 0; same && d < meta_of(reader, a->value)->shape.rank; d++)
        same = affine_same(&a->index[d], &b->index[d]);
    return same;
}

/* Values */

bool sp_operand_integer(sp_element_reader *reader, const sp_element *result,
                        const sp_argument *argument, sp_affine *integer)
{
    sp_element operand;
    if (argument->kind != SP_ARG_INT)
        return sp_element_operand(reader, result, argument, &operand) &&
               sp_element_integer(reader, &operand, integer);
    *integer = (sp_affine){.offset = argument->integer};
    /* A larger one would wrap around beside a tensor of int32. */
    return argument->integer.value > INT32_MIN && argument->integer.value < INT32_MAX;
}

static bool count_up(const sp_element_reader *reader, const sp_node *node, const sp_element *at,
                     sp_affine *integer)
{
    const sp_argument *start = sp_node_argument(node, "start");
    const sp_argument *step = sp_node_argument(node, "step");
    if ((start->kind != SP_ARG_NONE && start->kind != SP_ARG_INT) ||
        (step->kind != SP_ARG_NONE && !is_constant(step)))
        return false;
    const sp_affine first = {.offset = start->kind == SP_ARG_INT ? start->integer : sp_constant(0)};
    return sp_affine_add(reader, &first, is_constant(step) ? step->integer.value : 1, at->index,
                         integer);
}

static bool calculate(sp_element_reader *reader, const sp_node *node, const sp_element *at,
                      sp_affine *integer)
{
    const char *op = node->op_name;
    const sp_argument *alpha = sp_node_argument(node, "alpha");
    sp_affine x, y;
    if (!sp_operand_integer(reader, at, &node->arguments[0], &x))
        return false;
    if (sp_node_is_cast(node) || sp_op_is_among(op, " neg "))
        return sp_affine_add(reader, &(sp_affine){0}, sp_node_is_cast(node) ? 1 : -1, &x, integer);
    if (!sp_operand_integer(reader, at, &node->arguments[1], &y))
        return false;
    if (sp_op_is_among(op, " mul "))
        return !has_slopes(&y) && !y.offset.expr &&
               sp_affine_add(reader, &(sp_affine){0}, y.offset.value, &x, integer);
    if (!is_constant(alpha) || alpha->integer.value != 1)
        return false;
    return sp_op_is_among(op, " rsub ")
               ? sp_affine_add(reader, &y, -1, &x, integer)
               : sp_affine_add(reader, &x, sp_op_is_among(op, " add ") ? 1 : -1, &y, integer);
}

static bool read_integer(sp_element_reader *reader, const sp_element *at, sp_affine *integer)
{
    for (int p = 0; reader->positions && p < 2; p++)
        if (sp_elements_same(reader, at, &reader->positions[p])) {
            *integer = (sp_affine){.slope[SP_AT_ORIGIN] = 1};
            integer->slope[p ? SP_AT_KEY : SP_AT_QUERY] = 1;
            return true;
        }
    const sp_node *node = sp_maker_of(reader->builder, at->value);
    if (node && sp_op_is_among(node->op_name, " arange "))
        return count_up(reader, node, at, integer);
    return node &&
           (sp_node_is_cast(node) || sp_op_is_among(node->op_name, " add sub rsub mul neg ")) &&
           calculate(reader, node, at, integer);
}

bool sp_element_integer(sp_element_reader *reader, const sp_element *element, sp_affine *integer)
{
    const sp_dtype dtype = meta_of(reader, element->value)->dtype;
    if (dtype != SP_INT64 && dtype != SP_INT32)
        return false;
    const sp_element source = sp_element_source(reader, element);
    return sp_reader_enter(reader) &&
           sp_reader_leave(reader, read_integer(reader, &source, integer)) &&
           (dtype == SP_INT64 ||
            lies_in(reader, integer, sp_constant(INT32_MIN), sp_constant(INT32_MAX)));
}

static bool read_number(const sp_argument *argument, double *number)
{
    if (argument->kind == SP_ARG_FLOAT)
        *number = argument->real;
    else if (argument->kind == SP_ARG_BOOL)
        *number = argument->flag;
    else if (is_constant(argument))
        *number = (double)argument->integer.value;
    else
        return false;
    return true;
}

bool sp_element_fill(sp_element_reader *reader, const sp_element *element, double *fill)
{
    const sp_node *node = sp_maker_of(reader->builder, sp_element_source(reader, element).value);
    if (!node)
        return false;
    const char *op = node->op_name;
    *fill = sp_op_is_among(op, " ones ones_like new_ones ");
    if (*fill == 1 || sp_op_is_among(op, " zeros zeros_like new_zeros "))
        return true;
    if (sp_op_is_among(op, " full full_like new_full "))
        return read_number(sp_node_argument(node, "fill_value"), fill);
    if (sp_op_is_among(op, " fill "))
        return read_number(sp_node_argument(node, "value"), fill);
    return sp_op_is_among(op, " scalar_tensor ") && read_number(node->arguments, fill);
}

bool sp_operand_fill(sp_element_reader *reader, const sp_element *result,
                     const sp_argument *argument, double *fill)
{
    sp_element operand;
    return read_number(argument, fill) || (sp_element_operand(reader, result, argument, &operand) &&
                                           sp_element_fill(reader, &operand, fill));
}
