#include "daemon/planner/graph/build_numbers.h"

#include "base/checked.h"
#include "daemon/planner/graph/build_metas.h"
#include "daemon/planner/graph/build_names.h"

#include <math.h>
#include <string.h>

enum { MAX_OPERANDS = 3 };

typedef struct operation operation;
struct operation {
    const char *name;
    int arity;
    sp_number (*apply)(sp_symbols *symbols, const operation *self, const sp_number *in);
    sp_size (*on_sizes)(sp_symbols *, sp_size, sp_size);
    double (*on_reals)(double, double);
    double (*on_real)(double);
};

static sp_number integer(sp_size size)
{
    return (sp_number){SP_NUMBER_INT, size};
}

static sp_number boolean(bool flag)
{
    return (sp_number){SP_NUMBER_BOOL, sp_constant(flag)};
}

static bool is_integer(const sp_number *number)
{
    return number->kind == SP_NUMBER_BOOL || number->kind == SP_NUMBER_INT;
}

static bool depends_on_data(const sp_symbols *symbols, const sp_number *number)
{
    return number->from_data || sp_size_depends_on_data(symbols, number->size) ||
           sp_size_depends_on_data(symbols, number->denominator);
}

/* Under a guard, if it is symbolic. */
static double real_value(sp_symbols *symbols, const sp_number *number)
{
    if (number->kind == SP_NUMBER_REAL)
        return number->real;
    const double top = (double)sp_size_fix(symbols, number->size);
    return is_integer(number) ? top : top / (double)sp_size_fix(symbols, number->denominator);
}

/* Scale factors such as 2.0 and 0.5 are exact ratios too. */
static bool as_ratio(const sp_number *number, sp_number *ratio)
{
    enum { GRAIN = 64, LARGEST = 1 << 20 };
    const double scaled = number->real * GRAIN;
    *ratio = (sp_number){SP_NUMBER_RATIO, number->size, number->denominator};
    if (is_integer(number))
        ratio->denominator = sp_constant(1);
    if (number->kind != SP_NUMBER_REAL)
        return true;
    if (number->from_data || !(fabs(scaled) < LARGEST) || scaled != floor(scaled))
        return false;
    ratio->size = sp_constant((int64_t)scaled);
    ratio->denominator = sp_constant(GRAIN);
    return true;
}

static sp_number on_reals(sp_symbols *symbols, const operation *self, const sp_number *in)
{
    if (depends_on_data(symbols, &in[0]) || depends_on_data(symbols, &in[1]))
        return (sp_number){SP_NUMBER_REAL, .from_data = true};
    const double a = real_value(symbols, &in[0]);
    return (sp_number){SP_NUMBER_REAL,
                       .real = self->on_real ? self->on_real(a)
                                             : self->on_reals(a, real_value(symbols, &in[1]))};
}

static sp_number arithmetic(sp_symbols *symbols, const operation *self, const sp_number *in)
{
    if (!is_integer(&in[0]) || !is_integer(&in[1]))
        return on_reals(symbols, self, in);
    return integer(self->on_sizes(symbols, in[0].size, in[1].size));
}

static double real_sum(double a, double b)
{
    return a + b;
}

static double real_difference(double a, double b)
{
    return a - b;
}

static double real_product(double a, double b)
{
    return a * b;
}

static double real_quotient(double a, double b)
{
    return a / b;
}

static double real_floor_quotient(double a, double b)
{
    return floor(a / b);
}

static double real_remainder(double a, double b)
{
    return a - b * floor(a / b);
}

static sp_number scale(sp_symbols *symbols, const operation *self, const sp_number *in)
{
    sp_number a, b;
    const bool divides = !self->on_sizes;
    if (!divides && is_integer(&in[0]) && is_integer(&in[1]))
        return arithmetic(symbols, self, in);
    if (!as_ratio(&in[0], &a) || !as_ratio(&in[1], &b) || (divides && !b.size.value) ||
        !(a.size.expr || a.denominator.expr || b.size.expr || b.denominator.expr))
        return on_reals(symbols, self, in);
    a.size = sp_size_mul(symbols, a.size, divides ? b.denominator : b.size);
    a.denominator = sp_size_mul(symbols, a.denominator, divides ? b.size : b.denominator);
    return a;
}

static sp_number raise(sp_symbols *symbols, const operation *self, const sp_number *in)
{
    return in[1].size.value < 0 ? on_reals(symbols, self, in) : arithmetic(symbols, self, in);
}

static sp_size shift_left(sp_symbols *symbols, sp_size a, sp_size bits)
{
    return sp_size_mul(symbols, a, sp_size_power(symbols, sp_constant(2), bits));
}

static sp_size shift_right(sp_symbols *symbols, sp_size a, sp_size bits)
{
    return sp_size_floordiv(symbols, a, sp_size_power(symbols, sp_constant(2), bits));
}

static sp_size negated(sp_symbols *symbols, sp_size a, sp_size unused)
{
    return sp_size_sub(symbols, unused, a);
}

static double real_negated(double a)
{
    return -a;
}

static sp_size magnitude(sp_symbols *symbols, sp_size a, sp_size zero)
{
    return sp_size_max(symbols, a, sp_size_sub(symbols, zero, a));
}

static sp_size truncated_quotient(sp_symbols *symbols, sp_size a, sp_size b)
{
    const sp_size zero = sp_constant(0);
    return sp_size_lt(symbols, a, zero) == sp_size_lt(symbols, b, zero)
               ? sp_size_floordiv(symbols, a, b)
               : sp_size_ceildiv(symbols, a, b);
}

static sp_number rounded(sp_symbols *symbols, const operation *self, const sp_number *in)
{
    if (is_integer(in))
        return integer(in->size);
    if (in->kind == SP_NUMBER_RATIO && self->on_sizes)
        return integer(self->on_sizes(symbols, in->size, in->denominator));
    const sp_number real = on_reals(symbols, self, in);
    if (real.from_data)
        return integer(sp_size_unknown(symbols, INT64_MIN, INT64_MAX));
    if (!(fabs(real.real) < 0x1p63))
        return integer(sp_size_floordiv(symbols, sp_constant(1), sp_constant(0))); /* overflows */
    return integer(sp_constant((int64_t)real.real));
}

static sp_number to_real(sp_symbols *symbols, const operation *self, const sp_number *in)
{
    (void)symbols, (void)self;
    sp_number ratio;
    return is_integer(in) && as_ratio(in, &ratio) ? ratio : *in;
}

static sp_number compare(sp_symbols *symbols, const operation *self, const sp_number *in)
{
    if (depends_on_data(symbols, &in[0]) || depends_on_data(symbols, &in[1]))
        return (sp_number){SP_NUMBER_BOOL, .from_data = true};
    sp_size a = in[0].size, b = in[1].size;
    if (!is_integer(&in[0]) || !is_integer(&in[1])) {
        const double left = real_value(symbols, &in[0]), right = real_value(symbols, &in[1]);
        a = sp_constant(left > right);
        b = sp_constant(left < right);
    }
    const char *relation = strchr(self->name, '.') + 1;
    if (relation[0] == 'e' || relation[0] == 'n')
        return boolean(sp_size_eq(symbols, a, b) == (relation[0] == 'e'));
    const sp_size low = relation[0] == 'l' ? a : b, high = relation[0] == 'l' ? b : a;
    return boolean(relation[1] == 't' ? sp_size_lt(symbols, low, high)
                                      : sp_size_le(symbols, low, high));
}

static sp_size bits_and(sp_symbols *symbols, sp_size a, sp_size b)
{
    const int64_t left = sp_size_fix(symbols, a);
    return sp_constant(left & sp_size_fix(symbols, b));
}

static sp_size bits_or(sp_symbols *symbols, sp_size a, sp_size b)
{
    const int64_t left = sp_size_fix(symbols, a);
    return sp_constant(left | sp_size_fix(symbols, b));
}

static sp_size is_zero(sp_symbols *symbols, sp_size a, sp_size zero)
{
    return sp_constant(sp_size_eq(symbols, a, zero));
}

static sp_number logic(sp_symbols *symbols, const operation *self, const sp_number *in)
{
    return (sp_number){in[0].kind == SP_NUMBER_INT ? SP_NUMBER_INT : SP_NUMBER_BOOL,
                       self->on_sizes(symbols, in[0].size, in[1].size),
                       .from_data = in[0].from_data || in[1].from_data};
}

static sp_number choose(sp_symbols *symbols, const operation *self, const sp_number *in)
{
    (void)self;
    if (!in[0].from_data)
        return in[in[0].size.value ? 1 : 2];
    if (in[1].kind == SP_NUMBER_INT)
        return integer(sp_size_unknown(symbols, INT64_MIN, INT64_MAX));
    return (sp_number){is_integer(&in[1]) ? SP_NUMBER_BOOL : SP_NUMBER_REAL, .from_data = true};
}

/* An operand that an operation lacks is the integer 0. */
static const operation operations[] = {
    {"_operator.add", 2, arithmetic, sp_size_add, real_sum},
    {"_operator.sub", 2, arithmetic, sp_size_sub, real_difference},
    {"_operator.mul", 2, scale, sp_size_mul, real_product},
    {"_operator.truediv", 2, scale, NULL, real_quotient},
    {"_operator.floordiv", 2, arithmetic, sp_size_floordiv, real_floor_quotient},
    {"_operator.mod", 2, arithmetic, sp_size_mod, real_remainder},
    {"_operator.pow", 2, raise, sp_size_power, pow},
    {"_operator.pos", 1, arithmetic, sp_size_add, real_sum},
    {"_operator.neg", 1, arithmetic, negated, NULL, real_negated},
    {"_operator.abs", 1, arithmetic, magnitude, NULL, fabs},
    {"_operator.lshift", 2, logic, shift_left},
    {"_operator.rshift", 2, logic, shift_right},
    {"_operator.and_", 2, logic, bits_and},
    {"_operator.or_", 2, logic, bits_or},
    {"_operator.not_", 1, logic, is_zero},
    {"_operator.eq", 2, compare},
    {"_operator.ne", 2, compare},
    {"_operator.lt", 2, compare},
    {"_operator.le", 2, compare},
    {"_operator.gt", 2, compare},
    {"_operator.ge", 2, compare},
    {"torch.sym_not", 1, logic, is_zero},
    {"torch.sym_min", 2, arithmetic, sp_size_min, fmin},
    {"torch.sym_max", 2, arithmetic, sp_size_max, fmax},
    {"torch.sym_ite", 3, choose},
    {"torch.sym_float", 1, to_real},
    {"torch.sym_int", 1, rounded, truncated_quotient, NULL, trunc},
    {"torch.sym_sqrt", 1, on_reals, NULL, NULL, sqrt},
    {"torch._sym_sqrt", 1, on_reals, NULL, NULL, sqrt},
    {"math.trunc", 1, rounded, truncated_quotient, NULL, trunc},
    {"math.floor", 1, rounded, sp_size_floordiv, NULL, floor},
    {"math.ceil", 1, rounded, sp_size_ceildiv, NULL, ceil},
    {"builtins.round", 1, rounded, NULL, NULL, nearbyint},
};

static const operation *find_operation(const char *op)
{
    for (int i = 0; i < SP_COUNT_OF(operations); i++)
        if (strcmp(op, operations[i].name) == 0)
            return &operations[i];
    return NULL;
}

static bool reads_a_tensor(const char *op)
{
    return strncmp(op, "aten.", strlen("aten.")) == 0 &&
           sp_op_is_among(op, " sym_size sym_numel item _local_scalar_dense ");
}

bool sp_op_is_arithmetic(const char *op)
{
    return find_operation(op) || reads_a_tensor(op) || strcmp(op, "torch.sym_sum") == 0;
}

bool sp_build_define_number(sp_graph_builder *builder, sp_scope *scope, const char *name,
                            sp_number number)
{
    sp_object *object = SP_NEW(builder->arena, sp_object, 1);
    object->number = sp_copy(builder->arena, &number, 1, sizeof number);
    return !*name || sp_build_define(builder, scope, name, object);
}

bool sp_build_read_number(sp_graph_builder *builder, const sp_scope *scope, const sp_item *item,
                          sp_number *number)
{
    *number = integer(sp_constant(0));
    if (item->kind == SP_ITEM_EXPRESSION)
        return sp_build_read_size(builder, (sp_source_size){0, item->text}, &number->size);
    if (item->kind == SP_ITEM_INTEGER) {
        *number = integer(sp_constant(item->integer));
    } else if (item->kind == SP_ITEM_FLAG) {
        *number = boolean(item->flag);
    } else if (item->kind == SP_ITEM_REAL) {
        *number = (sp_number){SP_NUMBER_REAL, .real = item->real};
    } else if (item->kind == SP_ITEM_SCALAR) {
        const sp_object *object = sp_build_lookup(builder, scope, item->text);
        if (!object)
            return false;
        if (!object->number)
            return sp_fail(builder->error, SP_INVALID, "'%s' is a tensor, not a number",
                           item->text);
        *number = *object->number;
    } else {
        return sp_fail(builder->error, SP_INVALID, "an argument must be a number, and is not");
    }
    return true;
}

bool sp_number_to_argument(sp_graph_builder *builder, const sp_number *number,
                           sp_argument *argument)
{
    const bool unknown = number->kind != SP_NUMBER_INT && depends_on_data(builder->symbols, number);
    if (unknown && !builder->options.meta_only)
        return sp_fail(builder->error, SP_UNSUPPORTED,
                       "it takes a number that .item() read from a tensor, which a plan cannot "
                       "hold; pass the tensor itself");
    if (number->kind == SP_NUMBER_INT)
        *argument = sp_size_argument(number->size);
    else if (number->kind == SP_NUMBER_BOOL)
        *argument = (sp_argument){.kind = SP_ARG_BOOL, .flag = number->size.value != 0};
    else
        *argument = (sp_argument){.kind = SP_ARG_FLOAT,
                                  .real = unknown ? 1 : real_value(builder->symbols, number)};
    return true;
}

sp_number sp_build_unknown_number(sp_graph_builder *builder, const sp_source_result *result)
{
    sp_size size;
    if (!sp_build_expect_unknown(builder, result->scalar) && result->scalar &&
        sp_build_read_size(builder, *result->scalar, &size))
        return integer(size);
    return integer(sp_size_unknown(builder->symbols, INT64_MIN, INT64_MAX));
}

static bool evaluate_on_tensor(sp_graph_builder *builder, const sp_scope *scope,
                               const sp_source_node *node, sp_number *result)
{
    const sp_source_argument *self = node->arguments;
    const bool one_size = sp_op_is_among(node->op, " sym_size ");
    if (node->argument_count != 1 + one_size || self->is_list ||
        self->items->kind != SP_ITEM_TENSOR || (one_size && self[1].is_list))
        return sp_fail(builder->error, SP_INVALID, "%s takes a tensor%s", node->op,
                       one_size ? " and a dimension" : "");
    const sp_object *tensor = sp_build_lookup_tensor(builder, scope, self->items->text);
    if (!tensor || (one_size && !sp_build_read_number(builder, scope, self[1].items, result)))
        return false;
    const sp_meta *meta = sp_build_meta_of(builder, tensor->value);
    const sp_dtype_class class = sp_dtype_class_of(meta->dtype);
    if (one_size) {
        const int64_t dim = sp_size_fix(builder->symbols, result->size), rank = meta->shape.rank;
        if (dim < -rank || dim >= rank)
            return sp_fail(builder->error, SP_INVALID, "'%s' has only %d dimensions",
                           self->items->text, meta->shape.rank);
        *result = integer(meta->shape.dim[(dim + rank) % rank]);
    } else if (sp_op_is_among(node->op, " sym_numel ")) {
        *result = integer(sp_shape_elements(builder->symbols, &meta->shape));
    } else if (class == SP_INTEGRAL && node->result_count) {
        *result = sp_build_unknown_number(builder, node->results);
    } else {
        *result =
            (sp_number){class == SP_BOOLEAN ? SP_NUMBER_BOOL : SP_NUMBER_REAL, .from_data = true};
    }
    return true;
}

static bool evaluate_on_numbers(sp_graph_builder *builder, const sp_scope *scope,
                                const sp_source_node *node, sp_number *result)
{
    const operation *found = find_operation(node->op); /* NULL for sym_sum */
    sp_number in[MAX_OPERANDS] = {{SP_NUMBER_INT}, {SP_NUMBER_INT}, {SP_NUMBER_INT}};
    int count = 0;
    *result = integer(sp_constant(0));
    for (int i = 0; i < node->argument_count; i++) {
        for (int j = 0; j < node->arguments[i].count; j++, count++) {
            sp_number *operand = &in[count % MAX_OPERANDS];
            if (!sp_build_read_number(builder, scope, &node->arguments[i].items[j], operand))
                return false;
            if (!found)
                result->size = sp_size_add(builder->symbols, result->size, operand->size);
        }
    }
    if (found && count != found->arity)
        return sp_fail(builder->error, SP_INVALID, "%s takes %d numbers, not %d", node->op,
                       found->arity, count);
    if (found)
        *result = found->apply(builder->symbols, found, in);
    return true;
}

bool sp_build_evaluate(sp_graph_builder *builder, sp_scope *scope, const sp_source_node *node)
{
    sp_number result;
    if (!(reads_a_tensor(node->op) ? evaluate_on_tensor : evaluate_on_numbers)(builder, scope, node,
                                                                               &result))
        return false;
    if (sp_symbols_take_overflow(builder->symbols))
        return sp_fail(builder->error, SP_INVALID, "%s overflows, or divides by zero", node->op);
    return !node->result_count ||
           sp_build_define_number(builder, scope, node->results[0].name, result);
}

bool sp_build_assert(sp_graph_builder *builder, const sp_scope *scope, const sp_source_node *node)
{
    const sp_source_argument *arguments = node->arguments;
    if (!node->argument_count || arguments->is_list || arguments->items->kind == SP_ITEM_TENSOR ||
        strcmp(node->op, "aten._assert_scalar.default") != 0)
        return true;
    sp_number condition;
    if (!sp_build_read_number(builder, scope, arguments->items, &condition))
        return false;
    const bool worded = node->argument_count > 1 && !arguments[1].is_list &&
                        arguments[1].items->kind == SP_ITEM_TEXT;
    return depends_on_data(builder->symbols, &condition) || condition.size.value ||
           sp_fail(builder->error, SP_INVALID, "the export's assertion fails at these sizes: %s",
                   worded ? arguments[1].items->text : "");
}
