/* How rules read and check a call's arguments. */
#include "daemon/planner/ops/builder.h"

#include "base/text.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

const sp_argument *sp_arg(const sp_builder *b, const char *name)
{
    static const sp_argument none = {.kind = SP_ARG_NONE};
    for (int i = 0; i < b->call->argument_count; i++)
        if (strcmp(b->call->arguments[i].name, name) == 0)
            return &b->call->arguments[i];
    return &none;
}

bool sp_arg_given(const sp_builder *b, const char *name)
{
    return sp_arg(b, name)->kind != SP_ARG_NONE;
}

sp_tensor *sp_arg_as_tensor(sp_builder *b, const sp_argument *argument, const char *name)
{
    if (argument->kind == SP_ARG_NONE)
        return NULL;
    if (argument->kind == SP_ARG_TENSOR) {
        b->operands[argument->operand].name = name;
        return &b->operands[argument->operand];
    }
    sp_tensor *number = SP_NEW(b->arena, sp_tensor, 1);
    number->name = name;
    number->dtype = argument->kind == SP_ARG_BOOL  ? SP_BOOL
                    : argument->kind == SP_ARG_INT ? SP_INT64
                                                   : SP_FLOAT32;
    number->is_number = true;
    number->operand = -1;
    return number;
}

sp_tensor *sp_arg_tensor(sp_builder *b, const char *name)
{
    return sp_arg_as_tensor(b, sp_arg(b, name), name);
}

sp_tensor *sp_arg_at(sp_builder *b, int position)
{
    const sp_argument *argument = &b->call->arguments[position];
    sp_tensor *t = sp_arg_as_tensor(b, argument, argument->name);
    sp_require(b, t, "argument '%s' must be a tensor", argument->name);
    return t;
}

sp_tensor **sp_arg_tensors(sp_builder *b, const char *name, int *count)
{
    const sp_argument *list = sp_arg(b, name);
    sp_require(b, list->list.count > 0, "%s must not be empty", name);
    sp_tensor **tensors = SP_NEW(b->arena, sp_tensor *, list->list.count);
    for (int i = 0; i < list->list.count; i++)
        tensors[i] =
            sp_arg_as_tensor(b, &list->list.items[i], sp_format(b->arena, "%s[%d]", name, i));
    *count = list->list.count;
    return tensors;
}

bool sp_arg_flag(const sp_builder *b, const char *name)
{
    const sp_argument *argument = sp_arg(b, name);
    return argument->kind == SP_ARG_BOOL && argument->flag;
}

sp_size sp_arg_size(const sp_builder *b, const char *name)
{
    const sp_argument *argument = sp_arg(b, name);
    return argument->kind == SP_ARG_INT ? argument->integer : sp_constant(sp_arg_flag(b, name));
}

int64_t sp_arg_int(sp_builder *b, const char *name)
{
    return sp_size_fix(b->symbols, sp_arg_size(b, name));
}

double sp_arg_real(const sp_builder *b, const char *name)
{
    const sp_argument *argument = sp_arg(b, name);
    return argument->kind == SP_ARG_FLOAT ? argument->real : (double)sp_arg_size(b, name).value;
}

bool sp_arg_is(const sp_builder *b, const char *name, const char *text)
{
    const sp_argument *argument = sp_arg(b, name);
    const bool is_text = argument->kind == SP_ARG_STRING || argument->kind == SP_ARG_MEMORY_FORMAT;
    return is_text && strcmp(argument->text, text) == 0;
}

sp_dtype sp_arg_dtype(const sp_builder *b, const char *name, sp_dtype otherwise)
{
    const sp_argument *argument = sp_arg(b, name);
    return argument->kind == SP_ARG_DTYPE ? argument->dtype : otherwise;
}

sp_sizes sp_arg_sizes(sp_builder *b, const char *name)
{
    const sp_argument *argument = sp_arg(b, name);
    const bool is_list = argument->kind == SP_ARG_LIST;
    const int count = is_list ? argument->list.count : argument->kind == SP_ARG_INT;
    const sp_sizes sizes = {count, SP_NEW(b->arena, sp_size, count)};
    for (int i = 0; i < count; i++)
        sizes.at[i] = is_list ? argument->list.items[i].integer : argument->integer;
    return sizes;
}

const sp_size *sp_arg_spatial(sp_builder *b, const char *name, int count, int64_t least,
                              const sp_size *otherwise)
{
    const sp_sizes given = sp_arg_sizes(b, name);
    if (given.count == 0 && otherwise)
        return otherwise;
    sp_require(b, given.count == 1 || given.count == count, "%s must have 1 or %d entries, not %d",
               name, count, given.count);
    sp_size *sizes = SP_NEW(b->arena, sp_size, count);
    for (int i = 0; i < count; i++) {
        sizes[i] = given.at[given.count == 1 ? 0 : i];
        sp_require(b, sp_at_least(b, sizes[i], least), "%s must be at least %" PRId64 ", not %s",
                   name, least, sp_show(b, sizes[i]));
    }
    return sizes;
}

int sp_wrap_dim(sp_builder *b, int64_t dim, int rank)
{
    const int count = rank ? rank : 1;
    sp_require(b, dim >= -count && dim < count,
               "dimension %" PRId64 " is out of range: it must be from %d to %d", dim, -count,
               count - 1);
    return (int)(dim < 0 ? dim + count : dim);
}

int sp_arg_dim(sp_builder *b, const char *name, int rank)
{
    return sp_wrap_dim(b, sp_arg_int(b, name), rank);
}

sp_dim_set sp_arg_dims(sp_builder *b, const char *name, int rank)
{
    const sp_sizes dims = sp_arg_sizes(b, name);
    sp_dim_set set = 0;
    for (int i = 0; i < dims.count; i++) {
        const int dim = sp_wrap_dim(b, sp_size_fix(b->symbols, dims.at[i]), rank);
        sp_require(b, !(set >> dim & 1), "%s lists dimension %d twice", name, dim);
        set |= 1U << dim;
    }
    return set;
}

void sp_check_memory_format(sp_builder *b, const sp_tensor *t)
{
    const int rank = sp_arg_is(b, "memory_format", "channels_last")      ? 4
                     : sp_arg_is(b, "memory_format", "channels_last_3d") ? 5
                                                                         : t->rank;
    sp_require(b, t->rank == rank, "this memory format needs %d dimensions, not %d", rank, t->rank);
}

void sp_require_rank(sp_builder *b, const sp_tensor *t, int least, int most)
{
    if (!t || (t->rank >= least && t->rank <= most))
        return;
    const char *wanted = least == most         ? sp_format(b->arena, "%d", least)
                         : most >= SP_MAX_RANK ? sp_format(b->arena, "at least %d", least)
                                               : sp_format(b->arena, "%d to %d", least, most);
    sp_refuse(b, "%s must have %s dimensions, but is %s", t->name, wanted,
              sp_tensor_shape_text(b, t));
}

void sp_require_floating(sp_builder *b, const sp_tensor *t)
{
    sp_require(b, !t || sp_is_floating(t->dtype), "%s must be floating point, not %s", t->name,
               sp_dtype_name(t->dtype));
}

void sp_require_same_dtype(sp_builder *b, const sp_tensor *t, const sp_tensor *other)
{
    sp_require(b, !t || t->dtype == other->dtype, "%s is %s, but %s is %s", t->name,
               sp_dtype_name(t->dtype), other->name, sp_dtype_name(other->dtype));
}

void sp_require_index(sp_builder *b, const sp_tensor *t)
{
    sp_require(b, !t || t->dtype == SP_INT64 || t->dtype == SP_INT32,
               "%s must be int64 or int32, not %s", t->name, sp_dtype_name(t->dtype));
}

void sp_require_no_gradient(sp_builder *b, const sp_tensor *t)
{
    sp_require(b, !t || !t->requires_grad, "%s must not require a gradient: detach it", t->name);
}

void sp_require_fits(sp_builder *b, const char *name, sp_dtype dtype)
{
    if (sp_dtype_class_of(dtype) != SP_INTEGRAL)
        return;
    const double value = sp_arg_real(b, name);
    /* Loose by a factor of two, since PyTorch wraps small negative numbers into unsigned types. */
    sp_require(b, fabs(value) < ldexp(1, 8 * sp_dtype_bytes(dtype)), "%s is %g, which no %s holds",
               name, value, sp_dtype_name(dtype));
}

void sp_require_size(sp_builder *b, const sp_tensor *t, int dim, sp_size size)
{
    sp_require(b, !t || sp_equal(b, t->size[dim], size), "dimension %d of %s %s must be %s", dim,
               t->name, sp_tensor_shape_text(b, t), sp_show(b, size));
}

const char *sp_tensor_shape_text(sp_builder *b, const sp_tensor *t)
{
    sp_text text = {b->arena};
    sp_text_puts(&text, "[");
    for (int d = 0; d < t->rank; d++)
        sp_text_printf(&text, "%s%s", d ? ", " : "", sp_show(b, t->size[d]));
    sp_text_puts(&text, "]");
    return sp_text_string(&text);
}
