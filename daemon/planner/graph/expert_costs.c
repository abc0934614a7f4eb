/* The traffic and the memory of an experts' body, for one row, from its steps' rules. */
#include "daemon/planner/graph/expert_steps.h"

#include "base/checked.h"

/* By row tensor, in steps. */
typedef struct life {
    int storage;     /* the tensor that it is a view of, or itself */
    int last_reader; /* past the last step, for the result */
    int storage_end; /* the last reader of any view of it */
    int first_saver; /* of any view of it, or -1 */
} life;

static void add_bytes(sp_row_bytes *sum, const sp_expert_steps *s, int tensor, double times)
{
    const sp_meta *meta = sp_row_meta(s, tensor);
    double bytes = times * sp_dtype_bytes(meta->dtype);
    for (int d = 1; d < meta->shape.rank; d++)
        bytes *= (double)meta->shape.dim[d].value;
    *(s->tensors[tensor].outer ? &sum->wide : &sum->fixed) += bytes;
}

static bool is_view(const sp_expert_step *step)
{
    return step->kind == SP_STEP_ROW_OP && step->node->rule->alias != SP_ALIAS_NONE &&
           step->rows[0] >= 0;
}

static bool has_gradient(const sp_expert_steps *s, int tensor)
{
    return tensor >= 0 && sp_row_meta(s, tensor)->requires_grad;
}

static bool trains_parameter(const sp_expert_steps *s, int parameter)
{
    return parameter >= 0 && s->builder->mode.grad_enabled &&
           sp_build_meta_of(s->builder, s->parameters[parameter])->requires_grad;
}

static bool saves_operand(const sp_expert_steps *s, const sp_expert_step *step, int operand)
{
    if (step->rows[operand] < 0)
        return false;
    if (step->kind == SP_STEP_PRODUCT)
        return trains_parameter(s, step->parameters[1]);
    return step->kind == SP_STEP_ROW_OP && step->node->rule->operands[operand].saved;
}

static bool saves_output(const sp_expert_step *step, int output)
{
    return step->kind == SP_STEP_ROW_OP && step->node->rule->outputs[output].saved;
}

/* A sum hands its own gradient to each term of its dtype. */
static bool makes_gradient(const sp_expert_steps *s, const sp_expert_step *step, int operand)
{
    return has_gradient(s, step->rows[operand]) &&
           !(step->kind == SP_STEP_ROW_OP && sp_rule_adds_two_terms(step->node->rule) &&
             sp_row_meta(s, step->rows[operand]) == sp_row_meta(s, step->first_output));
}

static void add_scratch(sp_row_bytes *sum, const sp_expert_steps *s, const sp_expert_step *step,
                        int scratch_life, double times)
{
    const sp_rule *rule = step->node->rule;
    for (int i = 0; step->kind == SP_STEP_ROW_OP && i < rule->scratch_count; i++) {
        const sp_scratch *scratch = &rule->scratch[i];
        const int rows = rule->outputs[0].dim[0].factor[0];
        if ((int)scratch->life != scratch_life || !(scratch->factors >> rows & 1))
            continue;
        double bytes = times * scratch->element_bytes;
        for (int f = 0; f < rule->factor_count; f++)
            bytes *=
                f != rows && scratch->factors >> f & 1 ? (double)rule->factors[f].size.value : 1;
        *(s->tensors[step->first_output].outer ? &sum->wide : &sum->fixed) += bytes;
    }
}

static sp_body_kernel count_kernel(const sp_expert_steps *s, const sp_expert_step *step)
{
    sp_body_kernel kernel = {.matrices = -1};
    int saved_count = 0;
    for (int i = 0; i < step->operand_count; i++) {
        const bool gets_gradient = makes_gradient(s, step, i), is_saved = saves_operand(s, step, i);
        kernel.gradient_count += gets_gradient || trains_parameter(s, step->parameters[i]);
        saved_count += is_saved || (step->kind == SP_STEP_PRODUCT && i == 1);
        if (step->rows[i] < 0)
            continue;
        add_bytes(&kernel.forward, s, step->rows[i], !is_view(step));
        add_bytes(&kernel.backward, s, step->rows[i], gets_gradient + is_saved);
    }
    /* Each gradient that needs another operand has its own kernel. */
    const int arrivals = sp_min(saved_count, kernel.gradient_count) < 2 ? 1 : 2;
    for (int i = 0; i < step->output_count; i++) {
        add_bytes(&kernel.forward, s, step->first_output + i, !is_view(step));
        add_bytes(&kernel.backward, s, step->first_output + i, arrivals + saves_output(step, i));
    }
    add_scratch(&kernel.forward, s, step, SP_SCRATCH_FORWARD, 2);
    add_scratch(&kernel.backward, s, step, SP_SCRATCH_BACKWARD, 2);
    if (step->kind == SP_STEP_PRODUCT) {
        kernel.matrices = step->parameters[1];
        kernel.depth = sp_row_meta(s, step->rows[0])->shape.dim[1].value;
        kernel.columns = sp_row_meta(s, step->first_output)->shape.dim[1].value;
        kernel.has_wide_depth = s->tensors[step->rows[0]].outer;
        kernel.has_wide_columns = s->tensors[step->first_output].outer;
    }
    return kernel;
}

static void note_saved(life *lives, int tensor, int step)
{
    life *storage = &lives[lives[tensor].storage];
    if (storage->first_saver < 0)
        storage->first_saver = step;
}

static void trace_lives(const sp_expert_steps *s, life *lives)
{
    lives[0] = (life){.first_saver = -1};
    for (int k = 0; k < s->step_count; k++) {
        const sp_expert_step *step = &s->steps[k];
        for (int i = 0; i < step->operand_count; i++) {
            if (step->rows[i] < 0)
                continue;
            lives[step->rows[i]].last_reader = lives[lives[step->rows[i]].storage].storage_end = k;
            if (saves_operand(s, step, i))
                note_saved(lives, step->rows[i], k);
        }
        for (int i = 0; i < step->output_count; i++) {
            const int t = step->first_output + i;
            lives[t] = (life){is_view(step) ? lives[step->rows[0]].storage : t, k, k, -1};
            if (saves_output(step, i))
                note_saved(lives, t, k);
        }
    }
    lives[s->tensor_count - 1].last_reader = s->step_count;
}

static sp_row_bytes saved_until(const sp_expert_steps *s, const life *lives, int last_step)
{
    sp_row_bytes saved = {0};
    for (int t = 0; t < s->tensor_count; t++)
        add_bytes(&saved, s, t, lives[t].first_saver >= 0 && lives[t].first_saver <= last_step);
    for (int k = 0; k <= last_step; k++)
        add_scratch(&saved, s, &s->steps[k], SP_SCRATCH_SAVED, 1);
    return saved;
}

static sp_body_moment forward_moment(const sp_expert_steps *s, const life *lives, int k)
{
    sp_body_moment moment = {saved_until(s, lives, k)};
    for (int t = 0; t < s->tensor_count; t++) {
        const bool is_saved = lives[t].first_saver >= 0 && lives[t].first_saver <= k;
        add_bytes(&moment.rows, s, t,
                  !is_saved && lives[t].storage == t && s->tensors[t].step <= k &&
                      lives[t].storage_end >= k);
    }
    add_scratch(&moment.rows, s, &s->steps[k], SP_SCRATCH_FORWARD, 1);
    return moment;
}

static sp_body_moment backward_moment(const sp_expert_steps *s, const life *lives, int k)
{
    const sp_expert_step *step = &s->steps[k];
    sp_body_moment moment = {saved_until(s, lives, k)};
    for (int t = 0; t < s->tensor_count; t++)
        add_bytes(&moment.rows, s, t,
                  has_gradient(s, t) && s->tensors[t].step <= k && lives[t].last_reader > k);
    for (int i = 0; i < step->operand_count; i++)
        if (makes_gradient(s, step, i))
            add_bytes(&moment.rows, s, step->rows[i], 1);
    add_scratch(&moment.rows, s, step, SP_SCRATCH_BACKWARD, 1);
    for (const sp_expert_step *later = step; later < s->steps + s->step_count; later++)
        for (int i = 0; i < later->operand_count; i++)
            if (trains_parameter(s, later->parameters[i]))
                moment.gradients |= 1U << later->parameters[i];
    return moment;
}

/* Or -1, if a later step reads rows from before it. */
static int find_last_product(const sp_expert_steps *s, const life *lives)
{
    int last = s->step_count - 1;
    while (s->steps[last].kind != SP_STEP_PRODUCT)
        last--;
    for (int t = 0; t < s->steps[last].first_output; t++)
        if (lives[t].last_reader > last)
            return -1;
    return last;
}

static void count_saved(sp_expert_steps *s, const life *lives)
{
    sp_row_bytes *saved = s->body.saved;
    const int last = s->body.last_product = find_last_product(s, lives);
    saved[SP_EXPERTS_SAVE_ALL] = saved_until(s, lives, s->step_count - 1);
    if (last < 0)
        return;
    const sp_row_bytes early = saved_until(s, lives, last);
    saved[SP_EXPERTS_RERUN_CHEAP] = saved[SP_EXPERTS_RERUN_PRODUCTS] =
        (sp_row_bytes){saved->fixed - early.fixed, saved->wide - early.wide};
    for (int k = 0; k < last; k++)
        add_bytes(&saved[SP_EXPERTS_RERUN_CHEAP], s, s->steps[k].first_output,
                  s->steps[k].kind == SP_STEP_PRODUCT);
}

void sp_count_expert_steps(sp_expert_steps *steps)
{
    sp_expert_body *body = &steps->body;
    life lives[SP_MOST_ROW_TENSORS] = {0};
    trace_lives(steps, lives);
    body->kernel_count = steps->step_count;
    for (int k = 0; k < steps->step_count; k++) {
        body->kernels[k] = count_kernel(steps, &steps->steps[k]);
        body->forward[k] = forward_moment(steps, lives, k);
        body->backward[k] = backward_moment(steps, lives, k);
    }
    count_saved(steps, lives);
}
