#include "client/cli/planner/trainers/search.h"

#include "base/checked.h"
#include "base/dtype.h"
#include "proto/plan_check.h"

#include <inttypes.h>
#include <string.h>

typedef struct search {
    sp_cli *cli;
    sp_arena *arena;
    const Shardplan__V1__PlanRequest *request;
    const sp_plan_message *ours;
    const sp_trainer *trainer;
    int64_t devices, host;
    int64_t rows; /* that data parallelism must divide */
    bool has_experts;
    sp_recipe *best;
} search;

static bool is_hybrid(const sp_recipe *r)
{
    return r->replicas > 1 && r->sharding != SP_UNSHARDED;
}

static void add_axis(Shardplan__V1__PlanRequest *request, int64_t size)
{
    if (size > 1)
        request->mesh[request->n_mesh++] = size;
}

static void set_mesh(sp_arena *arena, const sp_recipe *r, Shardplan__V1__PlanRequest *request)
{
    enum { DEGREES = 6 };
    const int64_t own_axis = r->context * r->tensor == 1 && r->expert < r->shards ? r->expert : 1;
    request->devices = 0;
    request->n_mesh = 0;
    request->mesh = SP_NEW(arena, int64_t, DEGREES);
    const int64_t sizes[DEGREES] = {r->pipeline, r->replicas, r->shards / own_axis,
                                    own_axis,    r->context,  r->tensor};
    for (int i = 0; i < DEGREES; i++)
        add_axis(request, sizes[i]);
    if (!request->n_mesh)
        request->mesh[request->n_mesh++] = 1;
}

/* The job's own options stay. Those that steer the search are the recipe's. */
static Shardplan__V1__PlanOptions *options_for(const search *s, const sp_recipe *r)
{
    static const char *const RECOMPUTE[SP_CHECKPOINT_END] = {"never", "selective", "blocks",
                                                             "always"};
    const Shardplan__V1__PlanOptions *asked = s->request->options;
    Shardplan__V1__PlanOptions *options = sp_message_new(s->arena, asked->base.descriptor);
    options->graph_version = asked->graph_version;
    options->microbatches = asked->microbatches;
    options->global_batch = asked->global_batch;
    options->compiled = asked->compiled;
    options->optimizer = asked->optimizer;
    options->expert_imbalance = asked->expert_imbalance;
    options->compute_dtype = asked->compute_dtype;
    options->parameter_dtype = s->trainer->keeps_float32_state ? "float32" : asked->parameter_dtype;
    options->reduce_dtype = s->trainer->reduces_in_float32 ? "float32" : asked->reduce_dtype;
    options->no_chunks = true;
    options->recompute = (char *)RECOMPUTE[r->checkpointing];
    options->baseline = r->tensor > 1                                                ? "tp"
                        : r->sharding == SP_UNSHARDED || r->shards * r->context == 1 ? "ddp"
                        : is_hybrid(r)                                               ? "hsdp"
                                                                                     : "fsdp";
    options->gather_again = r->sharding == SP_FULLY_SHARDED ? "always" : "never";
    options->hold_parameters = r->sharding == SP_HELD_FOR_STEP ? "always" : "never";
    options->experts = r->expert > 1 ? "routed" : "never";
    if (r->context > 1)
        options->attention = (char *)s->trainer->attention;
    if (r->pipeline > 1)
        options->pipeline = sp_format(s->arena, "%" PRId64, r->pipeline);
    if (r->schedule)
        options->schedule = (char *)r->schedule;
    return options;
}

static const char *options_text(sp_arena *arena, const Shardplan__V1__PlanRequest *request)
{
    const Shardplan__V1__PlanOptions *o = request->options;
    const char *const pairs[][2] = {{"baseline", o->baseline},
                                    {"recompute", o->recompute},
                                    {"gather-again", o->gather_again},
                                    {"hold-parameters", o->hold_parameters},
                                    {"experts", o->experts},
                                    {"attention", o->attention},
                                    {"pipeline", o->pipeline},
                                    {"schedule", o->schedule},
                                    {"parameter-dtype", o->parameter_dtype},
                                    {"reduce-dtype", o->reduce_dtype}};
    sp_text text = {arena};
    sp_text_printf(&text, "--mesh %s --memory %" PRId64 " --no-chunks",
                   sp_sizes_text(arena, request->mesh, request->n_mesh), o->memory_bytes);
    for (int i = 0; i < SP_COUNT_OF(pairs); i++)
        if (*pairs[i][1])
            sp_text_printf(&text, " --%s %s", pairs[i][0], pairs[i][1]);
    return sp_text_string(&text);
}

/* Tensor parallelism gives each rank whole heads of queries, keys and values. */
static bool heads_divide(const sp_plan_message *plan, int64_t tensor)
{
    bool divides = true;
    for (size_t n = 0; n < plan->n_nodes; n++) {
        if (!strstr(sp_strategy_of(plan, n)->op, "attention"))
            continue;
        for (size_t i = 0; i < plan->nodes[n]->n_operands && i < 3; i++) {
            const Shardplan__V1__TensorType *type =
                sp_type_of(plan, (size_t)plan->nodes[n]->operands[i]->tensor);
            divides &= type->n_shape != 4 || type->shape[1] % tensor == 0;
        }
    }
    for (size_t c = 0; c < plan->n_chunk_plans; c++)
        divides &= heads_divide(plan->chunk_plans[c], tensor);
    return divides;
}

/* A baseline that does not fit as it is may come back with other layouts. */
static bool follows_recipe(const sp_recipe *r)
{
    const Shardplan__V1__Summary *made = r->plan->summary;
    const int64_t data = r->replicas * r->shards;
    return made && made->data == data && made->context == r->context && made->tensor == r->tensor &&
           made->pipeline == r->pipeline && (made->expert > 1) == (r->expert > 1) &&
           made->shards == (r->sharding == SP_UNSHARDED ? 1 : r->shards * r->context) &&
           made->rows % (r->plan->options->microbatches * data) == 0;
}

/* ZeRO-1 has room for whole gradients all through the step. With one microbatch, our plans do not.
 * `plan` is any for this job. */
static int64_t uncounted_gradient_bytes(const sp_recipe *r, const sp_plan_message *plan)
{
    if (r->sharding != SP_HELD_FOR_STEP || plan->options->microbatches > 1)
        return 0;
    int64_t elements = 0;
    for (size_t t = 0; t < plan->n_tensors; t++) {
        const Shardplan__V1__TensorType *type = sp_type_of(plan, t);
        if (type->kind != SHARDPLAN__V1__TENSOR_TYPE__KIND__PARAMETER || !type->requires_grad)
            continue;
        int64_t own = 1;
        for (size_t d = 0; d < type->n_shape; d++)
            own = sp_saturating_mul(own, type->shape[d]);
        const int64_t expert = r->plan ? r->plan->summary->expert : r->expert;
        elements = sp_saturating_add(elements,
                                     own / (type->n_shape == 3 && expert > 1 ? expert : r->tensor));
    }
    return sp_saturating_mul(elements / r->pipeline,
                             sp_dtype_bytes(sp_dtype_parse(sp_reduce_dtype_of(plan))));
}

/* Our own request has passed, so only the graph can be unfit for what these degrees ask. */
static bool is_ruled_out(const sp_recipe *r, const sp_error *error)
{
    return error->code == SP_INFEASIBLE ||
           (error->code == SP_INVALID && r->context * r->expert * r->pipeline > 1);
}

/* `r->plan` stays NULL if it does not fit, or if the flags cannot say it. */
static bool price(const search *s, sp_recipe *r, sp_error *error)
{
    Shardplan__V1__PlanRequest request = *s->request;
    request.trace = false;
    request.options = options_for(s, r);
    const int64_t limit = s->ours->options->memory_bytes;
    request.options->memory_bytes =
        limit - (s->request->options->global_batch ? 0 : uncounted_gradient_bytes(r, s->ours));
    if (request.options->memory_bytes <= 0)
        return true;
    set_mesh(s->arena, r, &request);
    r->options = options_text(s->arena, &request);
    const sp_plan_response *response =
        sp_cli_call(s->cli, "/shardplan.v1.Planner/MakePlan", &request,
                    &shardplan__v1__plan_response__descriptor, error);
    if (!response)
        return is_ruled_out(r, error) || sp_fail_in(error, "pricing %s", r->options);
    if (!sp_plan_check_indices(response->plan, error))
        return false;
    r->plan = response->plan;
    const bool is_expressed = follows_recipe(r) && s->trainer->can_express(r);
    if (is_expressed)
        r->peak_bytes =
            sp_saturating_add(r->plan->peak_bytes, uncounted_gradient_bytes(r, r->plan));
    if (!is_expressed || r->peak_bytes > limit)
        r->plan = NULL;
    else if (!s->best->plan ||
             sp_whole_step_seconds(r->plan) < sp_whole_step_seconds(s->best->plan))
        *s->best = *r;
    return true;
}

/* Each level of checkpointing is slower than the one before it, so the first that fits is best. */
static bool try_checkpointing(const search *s, sp_recipe r, sp_checkpointing *enough,
                              sp_error *error)
{
    for (r.checkpointing = SP_CHECKPOINT_NONE; r.checkpointing < *enough; r.checkpointing++) {
        if (!(s->trainer->checkpointings >> r.checkpointing & 1))
            continue;
        if (!price(s, &r, error))
            return false;
        if (r.plan && r.checkpointing != SP_CHECKPOINT_SOME_BLOCKS)
            *enough = r.checkpointing;
        if (r.plan && !sp_checkpointed_blocks(r.plan))
            *enough = SP_CHECKPOINT_NONE;
    }
    return true;
}

/* More sharding is worth trying only where it might do with less checkpointing. */
static bool try_shardings(const search *s, sp_recipe r, sp_error *error)
{
    const unsigned offered =
        r.pipeline > 1 ? s->trainer->pipelined_shardings : s->trainer->shardings;
    sp_checkpointing enough = SP_CHECKPOINT_END;
    for (r.sharding = SP_HELD_FOR_STEP; r.sharding < SP_SHARDING_END; r.sharding++) {
        if (!(offered >> r.sharding & 1))
            continue;
        if (r.shards * r.context == 1) {
            r.sharding = SP_UNSHARDED;
            return try_checkpointing(s, r, &enough, error);
        }
        if (!try_checkpointing(s, r, &enough, error))
            return false;
    }
    return true;
}

/* DDP, and sharding within each host only. */
static bool try_replicas(const search *s, sp_recipe r, sp_error *error)
{
    const int64_t data = r.shards;
    r.replicas = data;
    r.shards = 1;
    if (data > 1 && !try_checkpointing(s, r, &(sp_checkpointing){SP_CHECKPOINT_END}, error))
        return false;
    r.replicas = data / s->host;
    r.shards = s->host;
    return data <= s->host || data % s->host || s->host == 1 || try_shardings(s, r, error);
}

static bool try_degrees(const search *s, sp_recipe r, sp_error *error)
{
    if (r.pipeline > 1 && !s->trainer->has_zero_bubble && !r.schedule) {
        sp_recipe other = r;
        r.schedule = "1f1b";
        other.schedule = "interleaved";
        return try_degrees(s, r, error) && try_degrees(s, other, error);
    }
    if (!try_shardings(s, r, error) ||
        (r.pipeline * r.context * r.tensor == 1 && !try_replicas(s, r, error)))
        return false;
    const int64_t stage = s->devices / r.pipeline;
    const int64_t groups[] = {sp_min(s->host, stage), s->ours->summary->expert};
    for (int i = 0; i < SP_COUNT_OF(groups) && s->has_experts; i++) {
        r.expert = groups[i];
        if (r.expert > 1 && stage % r.expert == 0 && (!i || groups[1] != groups[0]) &&
            !try_shardings(s, r, error))
            return false;
    }
    return true;
}

/* The sequence is split as little as the rows allow, or as our own plan splits it. */
static bool try_contexts(const search *s, int64_t pipeline, int64_t tensor, sp_error *error)
{
    const int64_t rest = s->devices / pipeline / tensor, length = s->ours->summary->length;
    bool is_first = true;
    for (int64_t context = 1; rest % context == 0; context *= 2) {
        if (context > 1 && (!s->trainer->attention || length % (2 * context * tensor)))
            break;
        if (s->rows % (rest / context) || !(is_first || context == s->ours->summary->context))
            continue;
        is_first = false;
        const sp_recipe degrees = {.pipeline = pipeline,
                                   .replicas = 1,
                                   .shards = rest / context,
                                   .context = context,
                                   .tensor = tensor,
                                   .expert = 1};
        if (!try_degrees(s, degrees, error))
            return false;
    }
    return true;
}

static bool try_depth(const search *s, int64_t pipeline, sp_error *error)
{
    if (pipeline < 1 || s->devices % pipeline || (pipeline > 1 && !s->trainer->pipelined_shardings))
        return true;
    const int64_t stage = s->devices / pipeline;
    for (int64_t tensor = 1; tensor <= s->host && stage % tensor == 0; tensor *= 2) {
        if (!heads_divide(s->ours, tensor) || s->ours->summary->length % tensor)
            break;
        if (!try_contexts(s, pipeline, tensor, error))
            return false;
        /* It gained nothing, and there is no recomputation that more of it could spare. */
        const sp_recipe *best = s->best;
        if (best->plan && best->pipeline == pipeline && best->tensor < tensor &&
            !sp_checkpointed_blocks(best->plan))
            break;
    }
    return true;
}

static bool has_stacked_matrices(const sp_plan_message *plan)
{
    for (size_t t = 0; t < plan->n_types; t++) {
        const Shardplan__V1__TensorType *type = plan->types[t];
        if (type->kind == SHARDPLAN__V1__TENSOR_TYPE__KIND__PARAMETER && type->n_shape == 3)
            return true;
    }
    return false;
}

bool sp_find_best_recipe(sp_cli *cli, const Shardplan__V1__PlanRequest *request,
                         const sp_plan_message *ours, const sp_trainer *trainer, sp_recipe *best,
                         sp_error *error)
{
    search s = {cli,
                sp_cli_arena(cli),
                request,
                ours,
                trainer,
                .devices = 1,
                .host = sp_max(ours->cluster->devices_per_host, 1),
                .rows = ours->summary->rows / sp_max(request->options->microbatches, 1),
                .has_experts = has_stacked_matrices(ours),
                .best = best};
    for (size_t axis = 0; axis < ours->n_mesh; axis++)
        s.devices *= ours->mesh[axis];
    *best = (sp_recipe){0};
    const int64_t depth = ours->summary->pipeline;
    return try_depth(&s, 1, error) &&
           (depth <= 1 || (try_depth(&s, depth, error) && try_depth(&s, 2 * depth, error)));
}
