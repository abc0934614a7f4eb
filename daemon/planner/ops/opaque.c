/* An opaque part: code that the client could not trace, and runs eagerly. The call's arguments say
 * what the client measured of it, and its results are as the graph records them. */
#include "daemon/planner/ops/builder.h"

#include <math.h>
#include <pthread.h>

/* Gives the first dimension of each marked tensor the one factor that may be split. */
static sp_factor_set bind_rows(sp_builder *b, sp_tensor *const *operands, int count)
{
    const sp_argument *marks = sp_arg(b, "has_rows");
    sp_require(b, marks->list.count == count + b->outputs.count,
               "has_rows has %d entries, but there are %d operands and results", marks->list.count,
               count + b->outputs.count);
    int rows = -1;
    for (int i = 0; i < marks->list.count; i++) {
        sp_tensor *t = i < count ? operands[i] : b->outputs.items[i - count];
        if (!marks->list.items[i].flag)
            continue;
        sp_require_rank(b, t, 1, SP_MAX_RANK);
        if (rows < 0)
            rows = sp_rule_dim(b, t, 0, SP_FACTOR_PASS);
        else
            sp_rule_match(b, t, 0, rows);
    }
    for (int i = count; rows >= 0 && i < marks->list.count; i++)
        sp_require(b, marks->list.items[i].flag, "result %d has no rows, so no operand may",
                   i - count);
    return rows < 0 ? 0 : sp_only(rows);
}

static void count_saved_bytes(sp_builder *b, sp_factor_set rows)
{
    const int64_t bytes = sp_arg_int(b, "saved_bytes");
    sp_require(b, bytes >= 0, "saved_bytes is negative");
    const int64_t row_count = rows ? sp_max(b->factors[0].size.value, 1) : 1;
    const int row = sp_rule_factor(b, sp_constant(bytes / row_count), SP_FACTOR_WHOLE);
    sp_rule_intermediate(b, rows | sp_only(row), 1);
}

static void opaque_rule(sp_builder *b)
{
    int count;
    sp_tensor **operands = sp_arg_tensors(b, "operands", &count);
    sp_require(b, b->call->recorded_count > 0, "the graph records no result for it");
    for (int i = 0; i < count; i++)
        operands[i]->rule.saved = true;
    for (int i = 0; i < b->call->recorded_count; i++) {
        const sp_meta *recorded = &b->call->recorded[i];
        sp_tensor *y = sp_rule_output(b, recorded->dtype);
        for (int d = 0; d < recorded->shape.rank; d++)
            sp_rule_extend(b, y, recorded->shape.dim[d]);
    }
    const sp_factor_set rows = bind_rows(b, operands, count);
    sp_rule_no_empty_shard(b, rows);
    count_saved_bytes(b, rows);
    b->rule->flops = sp_arg_real(b, "flops");
    sp_require(b, isfinite(b->rule->flops) && b->rule->flops >= 0, "flops is no count");
    b->rule->backward_may_be_nonlinear = true;
    b->rule->runs_once = !sp_arg_flag(b, "repeatable");
}

static const sp_op_row row = {"opaque(Tensor[] operands, str reason, bool[] has_rows, float flops, "
                              "int saved_bytes, bool repeatable)",
                              opaque_rule};
static sp_parameter parameters[SP_MAX_PARAMETERS];
static sp_op op = {SP_OPAQUE_OP, &row};

static void read_schema(void)
{
    op.schema = (sp_schema){sp_schema_parse(sp_op_schema(&op), parameters), parameters};
}

const sp_op *sp_op_opaque(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_schema);
    return &op;
}
