/* Comparison, logic and selection, element by element. */
#include "daemon/planner/ops/pointwise.h"

/* A number that is 0 adds nothing to a partial sum, so it is left out of the linear set. */
static sp_tensor *unless_zero(sp_builder *b, sp_tensor *t)
{
    const bool is_zero =
        t->is_number && sp_arg_real(b, t->name) == 0 && !sp_arg_size(b, t->name).expr;
    return is_zero ? NULL : t;
}

static void where_rule(sp_builder *b)
{
    sp_tensor *all[] = {sp_arg_at(b, 0), sp_arg_at(b, 1), sp_arg_at(b, 2)}, *condition = all[0];
    sp_require(b, condition->dtype == SP_BOOL || condition->dtype == SP_UINT8,
               "condition must be bool, not %s", sp_dtype_name(condition->dtype));
    sp_rule_broadcast(b, all, 3, 0, sp_rule_output(b, sp_result_type(b, all + 1, 2)));
    sp_rule_pointwise_kernel(b);
    sp_rule_save(condition);
    sp_rule_linear(b, unless_zero(b, all[1]), unless_zero(b, all[2]));
}

static void masked_fill_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *mask = sp_arg_at(b, 1), *value = sp_arg_at(b, 2);
    sp_require(b, mask->dtype == SP_BOOL, "mask must be bool, not %s", sp_dtype_name(mask->dtype));
    sp_require_rank(b, value, 0, 0);
    sp_require_fits(b, "value", x->dtype);
    if (!sp_is_floating(x->dtype))
        sp_require_no_gradient(b, value);
    sp_rule_broadcast(b, (sp_tensor *[]){x, mask}, 2, 0, sp_rule_output(b, x->dtype));
    sp_rule_pointwise_kernel(b);
    sp_rule_save(mask);
    sp_rule_linear(b, x, unless_zero(b, value));
}

/* Each element is looked up in the second operand, which is needed whole. */
static void search_rule(sp_builder *b)
{
    const sp_dtype index = sp_arg_flag(b, "out_int32") ? SP_INT32 : SP_INT64;
    sp_require_rank(b, sp_arg_tensor(b, "boundaries"), 1, 1);
    sp_rule_elementwise(b, sp_arg_at(b, 0), b->variant & TO_BOOL ? SP_BOOL : index);
}

/* A vector of boundaries serves every value; otherwise each row has its own. */
static void sorted_search_rule(sp_builder *b)
{
    sp_tensor *sorted[] = {sp_arg_at(b, 0), sp_arg_tensor(b, "sorter")}, *x = sp_arg_at(b, 1);
    const int rank = sorted[0]->rank;
    sp_require_rank(b, sorted[0], 1, SP_MAX_RANK);
    sp_require_rank(b, sorted[1], rank, rank);
    if (rank > 1)
        sp_require_rank(b, x, rank, rank);
    sp_rule_elementwise(b, x, sp_arg_flag(b, "out_int32") ? SP_INT32 : SP_INT64);
    for (int i = 0; i < 2; i++)
        for (int d = 0; d < rank - 1; d++)
            sp_rule_align(b, sorted[i], d, x, d);
}

static void close_rule(sp_builder *b)
{
    sp_require_same_dtype(b, sp_arg_at(b, 1), sp_arg_at(b, 0));
    sp_require(b, sp_arg_real(b, "rtol") >= 0 && sp_arg_real(b, "atol") >= 0,
               "rtol and atol must not be negative");
    sp_pointwise(b);
}

enum { ORDERING = TO_BOOL | NO_COMPLEX };

static const sp_op_row rows[] = {
    {"eq.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, TO_BOOL, .in_place = "eq_.Tensor"},
    {"eq.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, TO_BOOL, .in_place = "eq_.Scalar"},
    {"ne.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, TO_BOOL, .in_place = "ne_.Tensor"},
    {"ne.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, TO_BOOL, .in_place = "ne_.Scalar"},
    {"lt.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, ORDERING, .in_place = "lt_.Tensor"},
    {"lt.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, ORDERING, .in_place = "lt_.Scalar"},
    {"le.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, ORDERING, .in_place = "le_.Tensor"},
    {"le.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, ORDERING, .in_place = "le_.Scalar"},
    {"gt.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, ORDERING, .in_place = "gt_.Tensor"},
    {"gt.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, ORDERING, .in_place = "gt_.Scalar"},
    {"ge.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, ORDERING, .in_place = "ge_.Tensor"},
    {"ge.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, ORDERING, .in_place = "ge_.Scalar"},
    {"greater.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, ORDERING,
     .in_place = "greater_.Tensor"},
    {"greater.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, ORDERING,
     .in_place = "greater_.Scalar"},
    {"isnan(Tensor self)", sp_pointwise_rule, TO_BOOL},
    {"isinf(Tensor self)", sp_pointwise_rule, TO_BOOL},
    {"isfinite(Tensor self)", sp_pointwise_rule, TO_BOOL},
    {"logical_not(Tensor self)", sp_pointwise_rule, TO_BOOL, .in_place = "logical_not_"},
    {"logical_and(Tensor self, Tensor other)", sp_pointwise_rule, TO_BOOL,
     .in_place = "logical_and_"},
    {"logical_or(Tensor self, Tensor other)", sp_pointwise_rule, TO_BOOL,
     .in_place = "logical_or_"},
    {"logical_xor(Tensor self, Tensor other)", sp_pointwise_rule, TO_BOOL,
     .in_place = "logical_xor_"},
    {"isneginf(Tensor self)", sp_pointwise_rule, ORDERING},
    {"isposinf(Tensor self)", sp_pointwise_rule, ORDERING},
    {"signbit(Tensor self)", sp_pointwise_rule, ORDERING},
    {"bitwise_not(Tensor self)", sp_pointwise_rule, BITS, .in_place = "bitwise_not_"},
    {"bitwise_and.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, BITS,
     .in_place = "bitwise_and_.Tensor"},
    {"bitwise_and.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, BITS,
     .in_place = "bitwise_and_.Scalar"},
    {"bitwise_or.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, BITS,
     .in_place = "bitwise_or_.Tensor"},
    {"bitwise_or.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, BITS,
     .in_place = "bitwise_or_.Scalar"},
    {"bitwise_xor.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, BITS,
     .in_place = "bitwise_xor_.Tensor"},
    {"bitwise_xor.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, BITS,
     .in_place = "bitwise_xor_.Scalar"},
    {"__and__.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, BITS,
     .in_place = "__iand__.Tensor"},
    {"__and__.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, BITS,
     .in_place = "__iand__.Scalar"},
    {"__or__.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, BITS,
     .in_place = "__ior__.Tensor"},
    {"__or__.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, BITS,
     .in_place = "__ior__.Scalar"},
    {"__xor__.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, BITS,
     .in_place = "__ixor__.Tensor"},
    {"__xor__.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, BITS,
     .in_place = "__ixor__.Scalar"},
    {"__lshift__.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, BITS | NO_BOOL},
    {"__lshift__.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, BITS | NO_BOOL},
    {"__rshift__.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, BITS | NO_BOOL},
    {"__rshift__.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, BITS | NO_BOOL},
    {"where.self(Tensor condition, Tensor self, Tensor other)", where_rule},
    {"where.ScalarSelf(Tensor condition, Scalar self, Tensor other)", where_rule},
    {"where.ScalarOther(Tensor condition, Tensor self, Scalar other)", where_rule},
    {"where.Scalar(Tensor condition, Scalar self, Scalar other)", where_rule},
    {"masked_fill.Scalar(Tensor self, Tensor mask, Scalar value)", masked_fill_rule,
     .in_place = "masked_fill_.Scalar"},
    {"masked_fill.Tensor(Tensor self, Tensor mask, Tensor value)", masked_fill_rule,
     .in_place = "masked_fill_.Tensor"},
    {"bucketize.Tensor(Tensor self, Tensor boundaries, *, bool out_int32=False, bool right=False)",
     search_rule},
    {"isin.Tensor_Tensor(Tensor elements, Tensor test_elements, *, bool assume_unique=False, bool "
     "invert=False)",
     search_rule, TO_BOOL},
    {"less.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, ORDERING},
    {"less.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, ORDERING},
    {"less_equal.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, ORDERING},
    {"less_equal.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, ORDERING},
    {"greater_equal.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, ORDERING},
    {"greater_equal.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, ORDERING},
    {"not_equal.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, TO_BOOL},
    {"not_equal.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, TO_BOOL},
    {"bitwise_left_shift.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, BITS | NO_BOOL},
    {"bitwise_right_shift.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, BITS | NO_BOOL},
    {"bitwise_left_shift.Tensor_Scalar(Tensor self, Scalar other)", sp_pointwise_rule,
     BITS | NO_BOOL},
    {"bitwise_right_shift.Tensor_Scalar(Tensor self, Scalar other)", sp_pointwise_rule,
     BITS | NO_BOOL},
    {"isreal(Tensor self)", sp_pointwise_rule, TO_BOOL},
    {"isclose(Tensor self, Tensor other, float rtol=1e-05, float atol=1e-08, bool equal_nan=False)",
     close_rule, TO_BOOL},
    {"isin.Tensor_Scalar(Tensor elements, Scalar test_element, *, bool assume_unique=False, bool "
     "invert=False)",
     search_rule, TO_BOOL},
    {"searchsorted.Tensor(Tensor sorted_sequence, Tensor self, *, bool out_int32=False, bool "
     "right=False, str? side=None, Tensor? sorter=None)",
     sorted_search_rule},
};
SP_FAMILY(comparisons, "Comparison and logic", rows);
