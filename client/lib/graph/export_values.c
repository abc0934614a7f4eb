/* An export's sizes, metas and single arguments. */
#include "base/checked.h"
#include "base/dtype.h"
#include "client/lib/graph/export.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef Shardplan__V1__Item item_message;

enum { STRIDED = 7 };

const sp_tree *sp_export_recorded(const sp_intern_table *values, const char *name)
{
    const int number = sp_intern_find(values, name, strlen(name));
    return number < 0 ? NULL : values->keys.items[number].value;
}

bool sp_export_example(const sp_tree *size, int64_t *value)
{
    return sp_tree_int(size, "as_int", value) ||
           sp_tree_int(sp_tree_get(sp_tree_get(size, "as_expr"), "hint"), "as_int", value);
}

static bool read_size(sp_export_reader *reader, const sp_tree *tree, int64_t *value,
                      const char **expression)
{
    return sp_tree_int(tree, "as_int", value) ||
           (*expression = sp_tree_text(sp_tree_get(tree, "as_expr"), "expr_str")) ||
           sp_fail(reader->error, SP_INVALID,
                   "a size is neither a 64-bit integer nor an expression");
}

static void set_size(Shardplan__V1__Size *size, int64_t value, const char *expression)
{
    size->kind_case =
        expression ? SHARDPLAN__V1__SIZE__KIND_EXPRESSION : SHARDPLAN__V1__SIZE__KIND_VALUE;
    if (expression)
        size->expression = (char *)expression;
    else
        size->value = value;
}

bool sp_export_read_size(sp_export_reader *reader, const sp_tree *tree, Shardplan__V1__Size **size)
{
    int64_t value = 0;
    const char *expression = NULL;
    if (!tree || !read_size(reader, tree, &value, &expression))
        return !tree;
    *size = sp_message_new(reader->arena, &shardplan__v1__size__descriptor);
    set_size(*size, value, expression);
    return true;
}

/* At the example's sizes. */
static Shardplan__V1__TensorMeta__Strides read_strides(const sp_tree *meta, const sp_tree *sizes)
{
    int64_t size[SP_MAX_RANK], stride[SP_MAX_RANK], layout = 0, dense = 1;
    int rank = 0;
    const sp_tree *next_stride = sp_tree_first(sp_tree_get(meta, "strides"));
    if (!sp_tree_int(meta, "layout", &layout) || layout != STRIDED)
        return SHARDPLAN__V1__TENSOR_META__STRIDES__UNKNOWN;
    SP_TREE_EACH (next_size, sizes) {
        if (!next_stride || !sp_export_example(next_size, &size[rank]) ||
            !sp_export_example(next_stride, &stride[rank++]))
            return SHARDPLAN__V1__TENSOR_META__STRIDES__UNKNOWN;
        next_stride = next_stride->next;
    }
    bool contiguous = true;
    while (rank--) {
        contiguous &= size[rank] == 1 || stride[rank] == dense;
        dense = sp_saturating_mul(dense, size[rank]);
    }
    return contiguous || !dense ? SHARDPLAN__V1__TENSOR_META__STRIDES__CONTIGUOUS
                                : SHARDPLAN__V1__TENSOR_META__STRIDES__OTHER;
}

static bool read_dtype(sp_export_reader *reader, const sp_tree *number, const char **name)
{
    if (!number || number->kind != SP_TREE_INT)
        return sp_fail(reader->error, SP_INVALID, "a dtype is missing");
    if (!sp_dtype_is_known(number->integer))
        return sp_fail(reader->error, SP_UNSUPPORTED, "dtype number %" PRId64 " is not supported",
                       number->integer);
    *name = sp_dtype_name((sp_dtype)number->integer);
    return true;
}

bool sp_export_read_meta(sp_export_reader *reader, const sp_tree *tree, bool may_require_grad,
                         Shardplan__V1__TensorMeta **meta)
{
    if (!tree)
        return true;
    const sp_tree *sizes = sp_tree_get(tree, "sizes"), *grad = sp_tree_get(tree, "requires_grad");
    const size_t rank = sp_tree_count(sizes);
    if (!sizes || sizes->kind != SP_TREE_ARRAY)
        return sp_fail(reader->error, SP_INVALID, "a tensor has no list of sizes");
    if (rank > SP_MAX_RANK)
        return sp_fail(reader->error, SP_TOO_LARGE, "a tensor has %zu dimensions; the limit is %d",
                       rank, SP_MAX_RANK);
    struct {
        const char *dtype;
        int32_t strides, requires_grad;
        struct {
            int64_t value;
            const char *expression;
        } dim[SP_MAX_RANK];
    } key = {NULL, read_strides(tree, sizes),
             may_require_grad && grad && grad->kind == SP_TREE_BOOL && grad->integer};
    if (!read_dtype(reader, sp_tree_get(tree, "dtype"), &key.dtype))
        return false;
    __typeof__(*key.dim) *end = key.dim;
    for (const sp_tree *size = sp_tree_first(sizes); size; size = size->next, end++)
        if (!read_size(reader, size, &end->value, &end->expression))
            return false;

    void **shared = sp_intern_value(&reader->metas, &key, (size_t)((char *)end - (char *)&key));
    if (!*shared) {
        Shardplan__V1__TensorMeta *made = *shared =
            sp_message_new(reader->arena, &shardplan__v1__tensor_meta__descriptor);
        made->dtype = (char *)key.dtype;
        made->strides = key.strides;
        made->requires_grad = key.requires_grad;
        made->n_shape = rank;
        made->shape = sp_messages_new(reader->arena, &shardplan__v1__size__descriptor, rank);
        for (size_t i = 0; i < rank; i++)
            set_size(made->shape[i], key.dim[i].value, key.dim[i].expression);
    }
    *meta = *shared;
    return true;
}

/* The readers of a form return false if the value does not have it. */

static bool set_text(item_message *item, const char *text)
{
    item->text = (char *)text; /* the strings share their place in the oneof */
    return text;
}

static bool read_none(sp_arena *arena, const sp_tree *value, item_message *item)
{
    (void)arena, (void)value;
    item->none = true;
    return true;
}

static bool read_flag(sp_arena *arena, const sp_tree *value, item_message *item)
{
    (void)arena;
    item->flag = value->integer != 0;
    return value->kind == SP_TREE_BOOL;
}

static bool read_integer(sp_arena *arena, const sp_tree *value, item_message *item)
{
    (void)arena;
    item->integer = value->integer;
    return value->kind == SP_TREE_INT || value->kind == SP_TREE_BOOL;
}

static bool read_real(sp_arena *arena, const sp_tree *value, item_message *item)
{
    (void)arena;
    if (value->kind != SP_TREE_STRING) {
        item->real = value->kind == SP_TREE_INT ? (double)value->integer : value->real;
        return value->kind == SP_TREE_INT || value->kind == SP_TREE_REAL;
    }
    const bool negative = *value->text == '-';
    item->real = *value->text == 'N' ? NAN : negative ? -INFINITY : INFINITY;
    return strcmp(value->text, "NaN") == 0 || strcmp(value->text + negative, "Infinity") == 0;
}

static bool read_text(sp_arena *arena, const sp_tree *value, item_message *item)
{
    (void)arena;
    return value->kind == SP_TREE_STRING && set_text(item, value->text);
}

static bool read_tensor(sp_arena *arena, const sp_tree *value, item_message *item)
{
    (void)arena;
    return set_text(item, sp_tree_text(value, "name"));
}

static bool read_device(sp_arena *arena, const sp_tree *value, item_message *item)
{
    const char *type = sp_tree_text(value, "type");
    int64_t index;
    return set_text(item, type && sp_tree_int(value, "index", &index)
                              ? sp_format(arena, "%s:%" PRId64, type, index)
                              : type);
}

static bool read_numbered(const char *const *names, int count, const sp_tree *value,
                          item_message *item)
{
    return value->kind == SP_TREE_INT && value->integer >= 1 && value->integer <= count &&
           set_text(item, names[value->integer - 1]);
}

static bool read_layout(sp_arena *arena, const sp_tree *value, item_message *item)
{
    static const char *const names[] = {"sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr",
                                        "sparse_bsc", "_mkldnn",    "strided"};
    (void)arena;
    return read_numbered(names, SP_COUNT_OF(names), value, item);
}

static bool read_memory_format(sp_arena *arena, const sp_tree *value, item_message *item)
{
    static const char *const names[] = {"contiguous_format", "channels_last", "channels_last_3d",
                                        "preserve_format"};
    (void)arena;
    return read_numbered(names, SP_COUNT_OF(names), value, item);
}

static const struct form {
    const char *name;
    Shardplan__V1__Item__KindCase kind; /* not set: it holds one of the other forms */
    bool (*read)(sp_arena *, const sp_tree *, item_message *);
} forms[] = {
    {"as_tensor", SHARDPLAN__V1__ITEM__KIND_TENSOR, read_tensor},
    {"as_int", SHARDPLAN__V1__ITEM__KIND_INTEGER, read_integer},
    {"as_none", SHARDPLAN__V1__ITEM__KIND_NONE, read_none},
    {"as_bool", SHARDPLAN__V1__ITEM__KIND_FLAG, read_flag},
    {"as_float", SHARDPLAN__V1__ITEM__KIND_REAL, read_real},
    {"as_string", SHARDPLAN__V1__ITEM__KIND_TEXT, read_text},
    {"as_operator", SHARDPLAN__V1__ITEM__KIND_TEXT, read_text},
    {"as_name", SHARDPLAN__V1__ITEM__KIND_SCALAR, read_text},
    {"as_scalar_type", SHARDPLAN__V1__ITEM__KIND_DTYPE},
    {"as_device", SHARDPLAN__V1__ITEM__KIND_DEVICE, read_device},
    {"as_layout", SHARDPLAN__V1__ITEM__KIND_LAYOUT, read_layout},
    {"as_memory_format", SHARDPLAN__V1__ITEM__KIND_MEMORY_FORMAT, read_memory_format},
    {"as_sym_int"},
    {"as_sym_bool"},
    {"as_sym_float"},
    {"as_optional_tensor"},
};

static const struct form *find_form(const char *name, size_t length)
{
    for (int i = 0; i < SP_COUNT_OF(forms); i++)
        if (strncmp(name, forms[i].name, length) == 0 && !forms[i].name[length])
            return &forms[i];
    return NULL;
}

const char *sp_export_item_form(const char *form)
{
    const size_t length = strlen(form);
    const struct form *found =
        length && form[length - 1] == 's' ? find_form(form, length - 1) : NULL;
    return found ? found->name : NULL;
}

static bool read_subgraph(sp_export_reader *reader, const sp_tree *value, item_message *item)
{
    sp_export_scope scope;
    item->kind_case = SHARDPLAN__V1__ITEM__KIND_BODY;
    item->body = (uint32_t)reader->bodies.count;
    return sp_export_read_body(reader, sp_tree_get(value, "graph"), &scope);
}

bool sp_export_read_item(sp_export_reader *reader, const char *form, const sp_tree *value,
                         item_message *item)
{
    const struct form *found = find_form(form, strlen(form));
    if (!found)
        return strcmp(form, "as_graph") == 0
                   ? read_subgraph(reader, value, item)
                   : sp_fail(reader->error, SP_UNSUPPORTED,
                             "an argument of the form '%s' cannot be planned", form);
    item->kind_case = found->kind;
    if (found->kind == SHARDPLAN__V1__ITEM__KIND_DTYPE)
        return read_dtype(reader, value, (const char **)&item->dtype);
    if (!found->kind && value->count == 1)
        return sp_export_read_item(reader, value->first->key, value->first, item);
    return (found->kind && found->read(reader->arena, value, item)) ||
           sp_fail(reader->error, SP_INVALID, "an argument's '%s' holds something else", form);
}
