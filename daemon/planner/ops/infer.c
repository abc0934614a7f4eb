/* Runs an op's rule on a call, and completes what it built. */
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/ops/builder.h"

#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void sp_refuse(sp_builder *b, const char *format, ...)
{
    char reason[sizeof b->error->message];
    va_list values;
    va_start(values, format);
    vsnprintf(reason, sizeof reason, format, values);
    va_end(values);
    const bool overflowed = sp_symbols_take_overflow(b->symbols);
    sp_error_set(b->error, SP_INVALID, "%s", overflowed ? "a size overflows 64 bits" : reason);
    longjmp(b->refused, 1);
}

static void read_operands(sp_builder *b)
{
    b->operands = SP_NEW(b->arena, sp_tensor, b->call->operand_count);
    for (int i = 0; i < b->call->operand_count; i++) {
        const sp_meta *meta = b->call->operands[i];
        sp_tensor *t = &b->operands[i];
        t->name = "an operand";
        t->rank = meta->shape.rank;
        memcpy(t->size, meta->shape.dim, (size_t)t->rank * sizeof *t->size);
        t->dtype = meta->dtype;
        t->requires_grad = meta->requires_grad && b->call->grad_enabled;
        t->operand = i;
    }
}

/* The twin's result must fit into the tensor that is written. */
static void write_in_place(sp_builder *b)
{
    const sp_tensor *self = sp_arg_at(b, 0);
    sp_tensor *y = b->outputs.items[0];
    bool fits = y->rank == self->rank;
    for (int d = 0; fits && d < y->rank; d++)
        fits = sp_equal(b, y->size[d], self->size[d]);
    sp_require(b, fits, "the result %s does not fit in place into self %s",
               sp_tensor_shape_text(b, y), sp_tensor_shape_text(b, self));
    sp_require(b, sp_dtype_class_of(y->dtype) <= sp_dtype_class_of(self->dtype),
               "the %s result cannot be written in place into a %s tensor", sp_dtype_name(y->dtype),
               sp_dtype_name(self->dtype));
    y->dtype = self->dtype;
}

/* Ranks could not agree on the shards of a size that only the run will tell. A factor that shares a
 * dimension with such a size would put it into a layout's spelling. */
static void mark_sizes_from_data(sp_builder *b, const sp_tensor *t)
{
    for (int d = 0; d < t->rank; d++)
        for (int i = 0; i < t->rule.dim[d].count; i++)
            if (t->size[d].expr && sp_size_depends_on_data(b->symbols, t->size[d]))
                b->factors[t->rule.dim[d].factor[i]].never_split = true;
}

static sp_rule_tensor finish_tensor(sp_builder *b, sp_tensor *t, bool has_backward)
{
    for (int d = 0; d < t->rank; d++) {
        const bool unbound = t->rule.dim[d].count == 0 && !t->rule.meta_only;
        if (unbound && !sp_always(t->size[d], 1) && b->factor_count < SP_MAX_FACTORS)
            sp_rule_dim(b, t, d, SP_FACTOR_WHOLE);
    }
    mark_sizes_from_data(b, t);
    t->rule.rank = t->rank;
    t->rule.saved = t->rule.saved && has_backward;
    return t->rule;
}

static sp_meta output_meta(sp_builder *b, const sp_tensor *y, bool gradients_flow)
{
    sp_meta meta = {.shape.rank = y->rank, .dtype = y->dtype};
    memcpy(meta.shape.dim, y->size, (size_t)y->rank * sizeof *y->size);
    meta.requires_grad = gradients_flow && sp_is_floating(y->dtype) && !y->detached;
    int64_t bytes = sp_tensor_is_empty(y) ? 0 : sp_dtype_bytes(y->dtype);
    for (int d = 0; d < y->rank; d++)
        sp_require(b, sp_checked_mul(bytes, y->size[d].value, &bytes),
                   "the size of the result %s overflows 64 bits", sp_tensor_shape_text(b, y));
    return meta;
}

/* Copies the lists into the rule, without what only a backward pass needs if there is none. */
static void finish_lists(sp_builder *b, bool has_backward)
{
    sp_rule *rule = b->rule;
    const sp_factor_set existing =
        b->factor_count == SP_MAX_FACTORS ? SP_ALL_FACTORS : sp_only(b->factor_count) - 1;
    for (int i = 0; i < b->rewrites.count; i++)
        b->rewrites.items[i].factors &= existing;
    for (int i = 0; i < b->exchanges.count; i++)
        if (has_backward || !b->exchanges.items[i].backward)
            b->exchanges.items[rule->exchange_count++] = b->exchanges.items[i];
    for (int i = 0; i < b->scratch.count; i++) {
        sp_scratch scratch = b->scratch.items[i];
        if (!has_backward && scratch.life == SP_SCRATCH_SAVED)
            continue;
        if (has_backward || scratch.life == SP_SCRATCH_FORWARD)
            b->scratch.items[rule->scratch_count++] = scratch;
    }
    rule->linear_count = b->outputs.count ? b->linear.count : 0;
    for (int i = 0; i < b->outputs.count; i++)
        if (!sp_is_floating(b->outputs.items[i]->dtype))
            rule->linear_count = 0;
    rule->linear = b->linear.items;
    rule->rewrite_count = b->rewrites.count;
    rule->rewrites = b->rewrites.items;
    rule->exchanges = b->exchanges.items;
    rule->scratch = b->scratch.items;
    rule->factor_count = b->factor_count;
    rule->factors = sp_copy(b->arena, b->factors, (size_t)b->factor_count, sizeof *b->factors);
}

/* Kernels may round a number to float32. */
static bool takes_infinite_number(const sp_call *call)
{
    for (int i = 0; i < call->argument_count; i++)
        if (call->arguments[i].kind == SP_ARG_FLOAT && fabs(call->arguments[i].real) > FLT_MAX)
            return true;
    return false;
}

static sp_inferred finish(sp_builder *b)
{
    sp_rule *rule = b->rule;
    rule->operand_count = b->call->operand_count;
    rule->output_count = b->outputs.count;
    sp_meta *metas = SP_NEW(b->arena, sp_meta, rule->output_count);
    const bool gradients_flow = sp_rule_has_backward(b);
    bool has_backward = false;
    for (int i = 0; i < rule->output_count; i++) {
        metas[i] = output_meta(b, b->outputs.items[i], gradients_flow);
        has_backward = has_backward || metas[i].requires_grad;
    }
    sp_require(b, !sp_symbols_take_overflow(b->symbols), "a size overflows 64 bits");

    sp_rule_tensor *tensors =
        SP_NEW(b->arena, sp_rule_tensor, rule->operand_count + rule->output_count);
    rule->operands = tensors;
    rule->outputs = tensors + rule->operand_count;
    for (int i = 0; i < rule->operand_count; i++)
        *tensors++ = finish_tensor(b, &b->operands[i], has_backward);
    for (int i = 0; i < rule->output_count; i++)
        *tensors++ = finish_tensor(b, b->outputs.items[i], has_backward);
    finish_lists(b, has_backward);
    rule->may_scale_infinitely |= takes_infinite_number(b->call);
    return (sp_inferred){rule->output_count, metas, b->scalar, rule};
}

static bool run_rule(sp_builder *b, sp_inferred *inferred)
{
    if (setjmp(b->refused))
        return false;
    read_operands(b);
    b->call->op->row->rule(b);
    if (b->call->op->twin)
        write_in_place(b);
    if (b->call->op->copies)
        b->rule->alias = SP_ALIAS_NONE;
    *inferred = finish(b);
    return true;
}

bool sp_op_infer(sp_arena *arena, sp_symbols *symbols, const sp_call *call, sp_inferred *inferred,
                 sp_error *error)
{
    sp_builder b = {arena,         symbols, call, call->op->row->variant, SP_NEW(arena, sp_rule, 1),
                    .error = error};
    b.rule->flop_share = 1;
    return run_rule(&b, inferred);
}

sp_rule *sp_rule_fallback(sp_arena *arena, const sp_call *call, int output_count,
                          const sp_meta *outputs)
{
    const int count = call->operand_count + output_count;
    sp_rule_tensor *tensors = SP_NEW(arena, sp_rule_tensor, count);
    sp_factor *factors = SP_NEW(arena, sp_factor, SP_MAX_FACTORS);
    sp_rule *rule = SP_NEW(arena, sp_rule, 1);
    *rule = (sp_rule){.operand_count = call->operand_count,
                      .output_count = output_count,
                      .factors = factors,
                      .operands = tensors,
                      .outputs = tensors + call->operand_count,
                      .flop_share = 1};
    bool has_backward = false;
    for (int i = 0; i < output_count; i++)
        has_backward = has_backward || (outputs[i].requires_grad && call->grad_enabled);
    for (int i = 0; i < count; i++) {
        const bool is_operand = i < call->operand_count;
        const sp_meta *meta = is_operand ? call->operands[i] : &outputs[i - call->operand_count];
        tensors[i].rank = meta->shape.rank;
        tensors[i].saved = has_backward && is_operand;
        for (int d = 0; d < meta->shape.rank && rule->factor_count < SP_MAX_FACTORS; d++) {
            tensors[i].dim[d] = (sp_dim_factors){1, {(uint8_t)rule->factor_count}};
            factors[rule->factor_count++] =
                (sp_factor){.size = meta->shape.dim[d], .kind = SP_FACTOR_WHOLE};
        }
    }
    return rule;
}
