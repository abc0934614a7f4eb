/* All work is counted in pointwise ops. docs/cost-model.md says how the weights were measured. */
#include "daemon/planner/program/host.h"

#include "base/checked.h"
#include "daemon/planner/ops/routed.h"
#include "daemon/planner/shard/strategy/flow.h"
#include "daemon/planner/shard/strategy/op_cost.h"
#include "daemon/planner/shard/strategy/op_traffic.h"

typedef struct op_weight {
    double forward, backward;
} op_weight;

static const op_weight VIEW = {0.3, 0.8}, POINTWISE = {1, 1.8}, NORM = {1.8, 3}, PRODUCT = {1.7, 5},
                       LIBRARY_CALL = {2, 5};
/* For each member of a bucket. */
static const double GATHER = 1, REDUCTION = 3;
/* For each tensor that goes to the host's memory, or comes back: a few pieces, and a view. */
static const double OFFLOAD = 4;
/* For each tensor in the list of a foreach op. */
static const double LIST_MEMBER = 0.3;

/* For the sorting, gathering and summing around a mixture's experts. */
static const op_weight ROUTING = {14, 12};

static op_weight experts_weight(const sp_expert_body *body)
{
    op_weight weight = ROUTING;
    for (int k = 0; k < body->kernel_count; k++) {
        const op_weight step = body->kernels[k].matrices < 0 ? POINTWISE : PRODUCT;
        weight.forward += step.forward;
        weight.backward += step.backward;
    }
    return weight;
}

static op_weight weight_of(const sp_op_site *site)
{
    if (site->rule->routing)
        return experts_weight(site->rule->routing->body);
    if (site->is_view)
        return VIEW;
    switch (site->rule->kernel) {
    case SP_KERNEL_PRODUCT:
        return PRODUCT;
    case SP_KERNEL_CONVOLUTION:
    case SP_KERNEL_FUSED_ATTENTION:
        return LIBRARY_CALL;
    case SP_KERNEL_ROWS:
    case SP_KERNEL_DROPOUT:
        return NORM;
    default:
        return POINTWISE;
    }
}

double sp_op_host_seconds(const sp_cluster *cluster, const sp_op_site *site, bool is_backward)
{
    if ((is_backward && !sp_site_has_backward(site)) || sp_is_fused_away(cluster, site->rule))
        return 0;
    const op_weight weight = weight_of(site);
    return cluster->host_op_seconds * (is_backward ? weight.backward : weight.forward);
}

/* Each chunk slices the operands, runs the body, and copies the results away. On its way back it
 * adds to the operands' gradients. */
static double loop_weight(const sp_plan *plan, const sp_instruction *step, bool both_ways)
{
    const sp_program *body = &step->loop->body;
    double weight = step->operand_count * (VIEW.forward + both_ways * POINTWISE.forward) +
                    step->output_count * POINTWISE.forward;
    for (const sp_instruction *inner = body->steps; inner < body->steps + body->step_count;
         inner++) {
        if (inner->loop) {
            weight += loop_weight(plan, inner, both_ways);
            continue;
        }
        const sp_op_site *site = &plan->flow->sites[inner->origin];
        const op_weight own = weight_of(site);
        weight += own.forward + (both_ways && sp_site_has_backward(site) ? own.backward : 0);
    }
    return weight * (double)sp_ceil_div(step->loop->extent, step->loop->chunk_size);
}

static double loop_weight_in(const sp_plan *plan, const sp_instruction *step, sp_pass pass)
{
    if (pass == SP_BACKWARD && step->loop->loss)
        return step->operand_count * POINTWISE.forward;
    return loop_weight(plan, step, pass == SP_BACKWARD || step->loop->loss);
}

double sp_action_host_seconds(const sp_plan *plan, const sp_instruction *first)
{
    const sp_cluster *cluster = &plan->settings->cluster;
    const int subject = first->action.subject;
    switch (first->action.kind) {
    case SP_RUN_NODE:
        return sp_op_host_seconds(cluster, &plan->flow->sites[subject], first->pass == SP_BACKWARD);
    case SP_RUN_LOOP:
        return cluster->host_op_seconds *
               loop_weight_in(plan, &plan->chunked->steps[subject], first->pass);
    case SP_REDISTRIBUTE:
        return cluster->host_op_seconds * POINTWISE.forward;
    case SP_START_GATHER:
        return cluster->host_op_seconds * GATHER * plan->schedule.buckets.items[subject].count;
    case SP_START_REDUCTION:
        return cluster->host_op_seconds * REDUCTION * plan->schedule.buckets.items[subject].count;
    default:
        return 0;
    }
}

bool sp_host_reads_counts(const sp_instruction *step)
{
    const sp_routing *routing = step->rule ? step->rule->routing : NULL;
    return routing && (step->shifted >> routing->experts & 1 || routing->loops_on_gpu);
}

double sp_update_host_seconds(const sp_cluster *cluster, double members)
{
    return cluster->host_op_seconds * LIST_MEMBER * members;
}

double sp_offload_host_seconds(const sp_cluster *cluster, int tensors)
{
    return cluster->host_op_seconds * OFFLOAD * tensors;
}

/* An all-reduce works in place. The others have a second buffer, which is packed or unpacked. */
double sp_collective_host_seconds(const sp_cluster *cluster, sp_step_kind kind)
{
    return cluster->host_collective_seconds * (kind == SP_STEP_ALL_REDUCE ? 1 : 2);
}
