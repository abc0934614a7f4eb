#include "daemon/planner/ops/routed.h"

#include "daemon/planner/ops/builder.h"

#include <math.h>
#include <pthread.h>

/* A row's place is an int32. Sorting takes keys and int64 places, twice over. */
enum { PLACE_BYTES = 4, SORTING_BYTES = 32 };

typedef struct routed_op {
    sp_op op;
    const sp_expert_body *body;
} routed_op;

static int add_width(sp_builder *b, int64_t width, int64_t block)
{
    const int factor = sp_rule_factor(b, sp_constant(width / block), SP_FACTOR_REDUCE);
    b->factors[factor].even_only = true;
    return factor;
}

static void bind_whole(sp_builder *b, sp_tensor *t, int dim, int64_t size)
{
    if (size > 1)
        sp_rule_bind(t, dim, sp_rule_factor(b, sp_constant(size), SP_FACTOR_WHOLE));
}

static void bind_parameters(sp_builder *b, sp_routing *routing)
{
    const sp_expert_body *body = routing->body;
    const int64_t block = body->width % SP_GROUPED_ALIGNMENT ? 1 : SP_GROUPED_ALIGNMENT;
    routing->width = body->width ? add_width(b, body->width, block) : -1;
    for (int p = 0; p < body->parameter_count; p++) {
        const sp_body_parameter *form = &body->parameters[p];
        sp_tensor *t = &b->operands[SP_ROUTED_PARAMETERS + p];
        sp_rule_save(t);
        if (form->is_per_expert)
            sp_rule_match(b, t, 0, routing->experts);
        if (!form->width_dim)
            continue;
        bind_whole(b, t, form->width_dim, form->outer);
        sp_rule_bind(t, form->width_dim, routing->width);
        bind_whole(b, t, form->width_dim, block * form->inner);
    }
    if (body->ends_with_bias && routing->width >= 0)
        sp_rule_add_once(b, sp_arg_tensor(b, "bias"), sp_only(routing->width));
}

static void describe_products(sp_builder *b, sp_routing *routing)
{
    const sp_expert_body *body = routing->body;
    const double rows = (double)b->factors[routing->tokens].size.value * (double)routing->choices;
    for (const sp_body_kernel *k = body->kernels; k < body->kernels + body->kernel_count; k++) {
        if (k->matrices < 0)
            continue;
        b->rule->flops += 2 * rows * (double)k->columns * (double)k->depth;
        routing->loops_on_gpu |= routing->parameters[k->matrices]->dtype != SP_BFLOAT16 ||
                                 k->columns % SP_GROUPED_ALIGNMENT ||
                                 k->depth % SP_GROUPED_ALIGNMENT;
    }
}

static void routed_rule(sp_builder *b)
{
    const sp_expert_body *body = ((const routed_op *)b->call->op)->body;
    sp_tensor *x = sp_arg_tensor(b, "input"), *ids = sp_arg_tensor(b, "ids");
    sp_tensor *weights = sp_arg_tensor(b, "weights"), *y = sp_rule_output(b, body->result_dtype);
    sp_routing *routing = SP_NEW(b->arena, sp_routing, 1);
    *routing = (sp_routing){.body = body,
                            .choices = ids->size[1].value,
                            .imbalance = sp_arg_real(b, "imbalance"),
                            .input_bytes = (double)x->size[1].value * sp_dtype_bytes(x->dtype),
                            .result_bytes =
                                (double)body->result_columns * sp_dtype_bytes(body->result_dtype),
                            .parameters = b->call->operands + SP_ROUTED_PARAMETERS,
                            .input_has_gradient = x->requires_grad,
                            .weights_have_gradient = weights->requires_grad};
    routing->tokens = sp_rule_carry(b, x, 0, y, SP_FACTOR_PASS);
    sp_rule_extend(b, y, sp_constant(body->result_columns));
    sp_rule_match(b, ids, 0, routing->tokens);
    sp_rule_match(b, weights, 0, routing->tokens);
    sp_rule_match(b, weights, 1, sp_rule_dim(b, ids, 1, SP_FACTOR_WHOLE));
    sp_rule_save(weights);
    sp_rule_save(x); /* for a rerun; as a rule, the router saves it anyway */
    routing->experts = sp_rule_factor(b, sp_constant(body->experts), SP_FACTOR_REDUCE);
    sp_rule_no_empty_shard(b, sp_only(routing->experts));
    sp_rule_rewrite(b, SP_REWRITE_LOCAL_EXPERTS, sp_only(routing->experts));
    bind_parameters(b, routing);
    describe_products(b, routing);

    const sp_factor_set rows = sp_rule_factors_of(ids);
    sp_rule_scratch(b, rows, SORTING_BYTES, SP_SCRATCH_FORWARD);
    sp_rule_scratch(b, rows, 4 * PLACE_BYTES, SP_SCRATCH_SAVED);
    sp_rule_scratch(b, rows, 2 * PLACE_BYTES, SP_SCRATCH_BACKWARD);
    b->rule->routing = routing;
    b->rule->sync_name = "ROUTING";
}

static const sp_op_row row = {
    "routed_experts(Tensor input, Tensor ids, Tensor weights, Tensor[] parameters, Tensor? bias, "
    "int experts, str body, float imbalance)",
    routed_rule};
static sp_parameter parameters[SP_MAX_PARAMETERS];
static sp_schema schema;

static void read_schema(void)
{
    const sp_op op = {SP_ROUTED_OP, &row};
    schema = (sp_schema){sp_schema_parse(sp_op_schema(&op), parameters), parameters};
}

const sp_op *sp_op_routed(sp_arena *arena, const sp_expert_body *body)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_schema);
    routed_op *made = SP_NEW(arena, routed_op, 1);
    *made = (routed_op){{SP_ROUTED_OP, &row, .schema = schema}, body};
    return &made->op;
}

const char *sp_expert_rerun_name(sp_expert_rerun rerun)
{
    static const char *const names[] = {"", "cheap", "products"};
    return names[rerun];
}

bool sp_may_rerun_experts(const sp_rule *rule)
{
    const sp_expert_body *body = rule->routing ? rule->routing->body : NULL;
    return body && body->last_product >= 0 && body->kernels[body->last_product].gradient_count;
}

sp_routed_shard sp_unsplit_shard(const sp_rule *rule)
{
    const sp_routing *routing = rule->routing;
    return (sp_routed_shard){.tokens = rule->factors[routing->tokens].size.value,
                             .experts = routing->body->experts,
                             .width =
                                 routing->width < 0 ? 0 : rule->factors[routing->width].size.value,
                             .ranks = 1};
}

/* The share of all rows that this many experts get at the most. */
static double busiest_share(const sp_routing *routing, int64_t experts)
{
    return fmin(1, routing->imbalance * (double)experts / (double)routing->body->experts);
}

double sp_rows_sent(const sp_rule *rule, sp_routed_shard shard)
{
    return (double)shard.tokens * (double)rule->routing->choices *
           busiest_share(rule->routing, shard.experts * shard.ranks);
}

double sp_rows_received(const sp_rule *rule, sp_routed_shard shard)
{
    /* A token chooses an expert once at the most. */
    const double each =
        fmin((double)rule->routing->choices * busiest_share(rule->routing, shard.experts),
             (double)shard.experts);
    return (double)shard.tokens * (double)shard.ranks * each;
}

static double width_share(const sp_rule *rule, sp_routed_shard shard)
{
    const int width = rule->routing->width;
    return width < 0 ? 1 : (double)shard.width / (double)rule->factors[width].size.value;
}

double sp_shard_row_bytes(const sp_rule *rule, sp_routed_shard shard, sp_row_bytes bytes)
{
    return bytes.fixed + bytes.wide * width_share(rule, shard);
}

double sp_shard_parameter_bytes(const sp_rule *rule, sp_routed_shard shard, int parameter)
{
    const sp_expert_body *body = rule->routing->body;
    const sp_meta *meta = rule->routing->parameters[parameter];
    double bytes = sp_dtype_bytes(meta->dtype);
    for (int d = 0; d < meta->shape.rank; d++)
        bytes *= (double)meta->shape.dim[d].value;
    if (body->parameters[parameter].is_per_expert)
        bytes *= (double)shard.experts / (double)body->experts;
    return body->parameters[parameter].width_dim ? bytes * width_share(rule, shard) : bytes;
}

static double gradient_bytes(const sp_rule *rule, sp_routed_shard shard, unsigned gradients)
{
    double bytes = 0;
    for (int p = 0; p < rule->routing->body->parameter_count; p++)
        bytes += gradients >> p & 1 ? sp_shard_parameter_bytes(rule, shard, p) : 0;
    return bytes;
}

static double fullest_moment(const sp_rule *rule, sp_routed_shard shard,
                             const sp_body_moment *moments)
{
    const double rows = sp_rows_received(rule, shard);
    double most = 0;
    for (int k = 0; k < rule->routing->body->kernel_count; k++)
        most = fmax(most, rows * sp_shard_row_bytes(rule, shard, moments[k].rows) +
                              gradient_bytes(rule, shard, moments[k].gradients));
    return most;
}

/* Rows on their way between the tokens' order and the body's: each step makes a copy. */
static double travelling_rows(const sp_rule *rule, sp_routed_shard shard)
{
    const double sent = sp_rows_sent(rule, shard), received = sp_rows_received(rule, shard);
    if (shard.ranks == 1)
        return shard.experts < rule->routing->body->experts ? 2 * sent : sent;
    return received + fmax(sent, shard.experts > 1 ? received : 0);
}

int64_t sp_routed_scratch_bytes(const sp_rule *rule, sp_routed_shard shard, int life)
{
    const sp_routing *routing = rule->routing;
    const sp_expert_body *body = routing->body;
    const double tokens = (double)shard.tokens, travelling = travelling_rows(rule, shard);
    const double results = sp_rows_sent(rule, shard) * routing->result_bytes;
    const double in_body =
        sp_rows_received(rule, shard) * sp_shard_row_bytes(rule, shard, body->saved[shard.rerun]);
    double bytes = in_body + (routing->weights_have_gradient ? results : 0);
    /* The op's results and gradients are counted from its start, but are made late. */
    if (life == SP_SCRATCH_FORWARD) {
        const double early = fmax(
            fmax(travelling * routing->input_bytes, in_body + travelling * routing->result_bytes),
            fullest_moment(rule, shard, body->forward));
        bytes = fmax(early - tokens * routing->result_bytes, in_body + results) - bytes;
    } else if (life == SP_SCRATCH_BACKWARD) {
        const double early = fmax(fmax(bytes + (1 + routing->weights_have_gradient) * results,
                                       in_body + travelling * routing->result_bytes),
                                  fullest_moment(rule, shard, body->backward));
        const double made = gradient_bytes(rule, shard, body->backward[0].gradients) +
                            (routing->input_has_gradient ? tokens * routing->input_bytes : 0);
        bytes = fmax(0, early - made - bytes);
    }
    return bytes < (double)INT64_MAX ? (int64_t)bytes : INT64_MAX;
}
