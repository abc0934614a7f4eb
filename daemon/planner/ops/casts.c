/* Copies and changes of dtype. */
#include "daemon/planner/ops/builder.h"

enum { ALWAYS_COPIES = 1 };

static void cast_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *model = sp_arg_tensor(b, "other");
    if (model)
        model->rule.meta_only = model->rule.no_gradient = true;
    const sp_dtype dtype = model ? model->dtype : sp_arg_dtype(b, "dtype", x->dtype);
    sp_check_memory_format(b, x);
    sp_rule_elementwise(b, x, dtype);
    b->rule->result_order = SP_ORDER_AS_OPERAND;
    const bool copies = b->variant & ALWAYS_COPIES || dtype != x->dtype || sp_arg_flag(b, "copy");
    sp_rule_view(b, x, copies ? SP_ALIAS_NONE : SP_ALIAS_VIEW);
    if (copies && sp_arg_is(b, "memory_format", "contiguous_format"))
        b->rule->result_order = SP_ORDER_CONTIGUOUS;
}

static void contiguous_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_check_memory_format(b, x);
    sp_rule_elementwise(b, x, x->dtype);
    const bool reorders = sp_arg_is(b, "memory_format", "channels_last") ||
                          sp_arg_is(b, "memory_format", "channels_last_3d");
    sp_rule_view(b, x, reorders ? SP_ALIAS_NONE : SP_ALIAS_IF_DENSE);
    b->rule->result_order = SP_ORDER_CONTIGUOUS;
}

static void detach_rule(sp_builder *b)
{
    cast_rule(b);
    sp_arg_at(b, 0)->rule.no_gradient = true;
}

/* The second argument's values, in the shape and dtype of the first. */
static void copy_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_rule_align_broadcast(b, sp_arg_at(b, 1), sp_rule_elementwise(b, x, x->dtype));
    b->rule->result_order = SP_ORDER_AS_OPERAND;
}

static void fill_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require_rank(b, sp_arg_tensor(b, "value"), 0, 0);
    sp_require_fits(b, "value", x->dtype);
    sp_rule_elementwise(b, x, x->dtype);
    b->rule->result_order = SP_ORDER_AS_OPERAND;
}

static const sp_op_row rows[] = {
    {"to.dtype(Tensor self, ScalarType dtype, bool non_blocking=False, bool copy=False, "
     "MemoryFormat? memory_format=None)",
     cast_rule},
    {"to.device(Tensor self, Device device, ScalarType dtype, bool non_blocking=False, bool "
     "copy=False, MemoryFormat? memory_format=None)",
     cast_rule},
    {"to.dtype_layout(Tensor self, *, " SP_TENSOR_OPTIONS
     ", bool non_blocking=False, bool copy=False, MemoryFormat? memory_format=None)",
     cast_rule},
    {"to.other(Tensor self, Tensor other, bool non_blocking=False, bool copy=False, MemoryFormat? "
     "memory_format=None)",
     cast_rule},
    {"type_as(Tensor self, Tensor other)", cast_rule},
    {"alias(Tensor self)", cast_rule},
    {"lift_fresh(Tensor self)", cast_rule},
    {"resolve_conj(Tensor self)", cast_rule},
    {"resolve_neg(Tensor self)", cast_rule},
    {"_to_copy(Tensor self, *, " SP_TENSOR_OPTIONS
     ", bool non_blocking=False, MemoryFormat? memory_format=None)",
     cast_rule, ALWAYS_COPIES},
    {"clone(Tensor self, *, MemoryFormat? memory_format=None)", cast_rule, ALWAYS_COPIES},
    {"lift_fresh_copy(Tensor self)", cast_rule, ALWAYS_COPIES},
    {"alias_copy(Tensor self)", cast_rule, ALWAYS_COPIES},
    {"contiguous(Tensor self, *, MemoryFormat memory_format=contiguous_format)", contiguous_rule},
    {"detach(Tensor self)", detach_rule, .in_place = "detach_"},
    {"copy(Tensor self, Tensor src, bool non_blocking=False)", copy_rule, .in_place = "copy_"},
    {"fill.Scalar(Tensor self, Scalar value)", fill_rule, .in_place = "fill_.Scalar"},
    {"fill.Tensor(Tensor self, Tensor value)", fill_rule, .in_place = "fill_.Tensor"},
    {"zero(Tensor self)", fill_rule, .in_place = "zero_"},
    {"positive(Tensor self)", cast_rule},
    {"conj(Tensor self)", cast_rule},
    {"_conj(Tensor self)", cast_rule},
};
SP_FAMILY(casts, "Copies and casts", rows);
