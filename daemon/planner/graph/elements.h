/* Reads single elements of the draft's tensors without their values. An element is addressed by
 * affine functions of attention's four indices, and followed back through the ops that made it:
 *
 *     (arange(n) + 3)[None, :] at [i, j]  ->  (arange(n) + 3) at [j]  ->  the number j + 3
 *
 * An answer holds for all indices and all values of the symbols. False means "not known". */
#pragma once

#include "daemon/planner/graph/builder.h"

typedef enum sp_index_variable {
    SP_AT_BATCH,
    SP_AT_HEAD,
    SP_AT_QUERY,
    SP_AT_KEY,
    SP_AT_ORIGIN, /* any integer: what a packed document's positions are counted from */
    SP_INDEX_VARIABLES
} sp_index_variable;

typedef struct sp_affine {
    int64_t slope[SP_INDEX_VARIABLES];
    sp_size offset;
} sp_affine;

typedef struct sp_element {
    int value;
    sp_affine index[SP_MAX_RANK];
} sp_element;

typedef struct sp_element_reader {
    const sp_graph_builder *builder;
    sp_size extent[SP_AT_ORIGIN]; /* of the variables, which count from 0 */
    int steps_left, depth;
    /* NULL, or two elements that are known to equal origin + query and origin + key. */
    const sp_element *positions;
} sp_element_reader;

/* The node that made a value, if it is one of PyTorch's ops with one result; else NULL. */
const sp_node *sp_maker_of(const sp_graph_builder *builder, int value);
/* The same, but NULL too unless the op is among `stems`, such as " view reshape ". */
const sp_node *sp_made_by(const sp_graph_builder *builder, int value, const char *stems);
/* Of kind SP_ARG_NONE if the op has no such argument. */
const sp_argument *sp_node_argument(const sp_node *node, const char *name);
/* The dimension that an argument names, counted from 0; or -1. */
int sp_named_dim(const sp_argument *argument, int rank);
/* Of a transpose or a permute: the operand's dimension that became `dim`. Otherwise -1. */
int sp_dim_before_permuting(const sp_node *node, int rank, int dim);
bool sp_node_is_cast(const sp_node *node);

bool sp_affine_is(const sp_affine *affine, sp_index_variable variable);
/* a + scale * b */
bool sp_affine_add(const sp_element_reader *reader, const sp_affine *a, int64_t scale,
                   const sp_affine *b, sp_affine *sum);
bool sp_affine_is_never_negative(const sp_element_reader *reader, const sp_affine *affine);

/* Bounds the work on one mask. Leave again after each true answer. */
bool sp_reader_enter(sp_element_reader *reader);
/* Returns `result`. */
bool sp_reader_leave(sp_element_reader *reader, bool result);

/* The element of `value` that broadcasts to `index` in a tensor of `shape`. */
bool sp_element_broadcast(const sp_element_reader *reader, int value, const sp_shape *shape,
                          const sp_affine *index, sp_element *element);
/* The same for a tensor argument of the pointwise op that made `result`. */
bool sp_element_operand(const sp_element_reader *reader, const sp_element *result,
                        const sp_argument *argument, sp_element *element);
/* Back through views, copies and lookups at known places, as far as that goes. */
sp_element sp_element_source(sp_element_reader *reader, const sp_element *element);
bool sp_elements_same(const sp_element_reader *reader, const sp_element *a, const sp_element *b);

bool sp_element_integer(sp_element_reader *reader, const sp_element *element, sp_affine *integer);
/* Of an argument of the pointwise op that made `result`: a number or a tensor. */
bool sp_operand_integer(sp_element_reader *reader, const sp_element *result,
                        const sp_argument *argument, sp_affine *integer);
/* The number that its tensor was filled with, before any rounding to the tensor's dtype. */
bool sp_element_fill(sp_element_reader *reader, const sp_element *element, double *fill);
bool sp_operand_fill(sp_element_reader *reader, const sp_element *result,
                     const sp_argument *argument, double *fill);
