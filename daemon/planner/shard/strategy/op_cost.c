#include "daemon/planner/shard/strategy/op_cost.h"

#include "base/checked.h"
#include "daemon/planner/ops/sequence.h"
#include "daemon/planner/shard/strategy/attention_tiles.h"
#include "daemon/planner/shard/strategy/op_traffic.h"
#include "daemon/planner/shard/strategy/routed_cost.h"
#include "daemon/planner/shard/strategy/split_attention_cost.h"

#include <math.h>

bool sp_site_has_backward(const sp_op_site *site)
{
    for (int i = 0; i < site->rule->output_count; i++)
        if (site->output_gradient[i])
            return true;
    return false;
}

int64_t sp_local_bytes(const sp_placed *placed, sp_dtype dtype)
{
    return placed ? sp_saturating_mul(placed->elements, sp_dtype_bytes(dtype)) : 0;
}

int64_t sp_scratch_bytes(const sp_rule *rule, const sp_strategy *strategy, const sp_mesh *mesh,
                         int life)
{
    if (strategy->split_attention)
        return strategy->split_attention->scratch_bytes[life];
    int64_t bytes =
        rule->routing
            ? sp_routed_scratch_bytes(rule, sp_routed_shard_of(rule, strategy, mesh), life)
            : 0;
    for (int i = 0; i < rule->scratch_count; i++) {
        const sp_scratch *scratch = &rule->scratch[i];
        const int64_t points = sp_local_points(rule, strategy, mesh, scratch->factors);
        if ((int)scratch->life == life)
            bytes = sp_saturating_add(bytes, sp_saturating_mul(points, scratch->element_bytes));
    }
    return bytes;
}

/* The elements of these factors over one rank of each group that splits none of them. */
static int64_t points_over_groups(const sp_network *network, const sp_rule *rule,
                                  const sp_strategy *strategy, const sp_exchange *exchange,
                                  sp_axis_set group)
{
    const sp_strategy unsplit = {0};
    const sp_axis_set all = (1U << network->mesh.axis_count) - 1;
    const sp_axis_set repeating = all & ~group & ~sp_axes_splitting(strategy, exchange->elements);
    return sp_saturating_mul(sp_local_points(rule, &unsplit, &network->mesh, exchange->elements),
                             network->group[repeating].size);
}

bool sp_exchange_step(const sp_network *network, const sp_rule *rule, const sp_strategy *strategy,
                      const sp_exchange *exchange, sp_step *step)
{
    const sp_axis_set axes = sp_axes_splitting(strategy, exchange->when_split);
    if (!axes)
        return false;
    const int64_t point_bytes = (int64_t)exchange->per_element * sp_dtype_bytes(exchange->dtype);
    const double local_bytes =
        (double)point_bytes *
        (double)sp_local_points(rule, strategy, &network->mesh, exchange->elements);
    /* A reduce-scatter and a gather, each of which moves all but one share. */
    const int64_t moved = 2 * (int64_t)(network->group[axes].size - 1) * point_bytes;
    *step = (sp_step){.kind = SP_STEP_ALL_REDUCE,
                      .axes = axes,
                      .bytes = sp_saturating_mul(
                          moved, points_over_groups(network, rule, strategy, exchange, axes)),
                      .seconds = sp_all_reduce_seconds(network, axes, local_bytes)};
    return true;
}

static double local_flops(const sp_rule *rule, const sp_strategy *strategy, const sp_mesh *mesh)
{
    double flops = rule->flops * (rule->flop_share > 0 ? rule->flop_share : 1);
    if (rule->band) {
        const sp_factor_set queries = (sp_factor_set)1 << rule->band->queries;
        flops = rule->flops * sp_band_share(rule, sp_local_points(rule, strategy, mesh, queries));
    }
    const sp_factor_set split = sp_split_factors(strategy);
    for (int f = 0; f < rule->factor_count && flops > 0; f++)
        if (split >> f & 1)
            flops *= (double)sp_local_points(rule, strategy, mesh, (sp_factor_set)1 << f) /
                     (double)rule->factors[f].size.value;
    return flops;
}

static int64_t local_size(const sp_rule *rule, const sp_strategy *strategy, const sp_mesh *mesh,
                          int operand, int dim)
{
    return sp_local_points(rule, strategy, mesh,
                           sp_factors_of_dim(&rule->operands[operand].dim[dim]));
}

/* There are too many kernels for the host to run ahead of them. */
static double tiled_seconds(const sp_network *network, const sp_op_site *site,
                            const sp_strategy *strategy, bool is_backward, double bytes)
{
    const sp_rule *rule = site->rule;
    const sp_mesh *mesh = &network->mesh;
    const int64_t queries = local_size(rule, strategy, mesh, 0, SP_SEQUENCE_DIM);
    const sp_tiled_work work = {
        .queries = queries,
        .heads = (double)local_size(rule, strategy, mesh, 0, SP_BATCH_DIM) *
                 (double)local_size(rule, strategy, mesh, 0, SP_HEADS_DIM),
        .scores = (double)queries * (double)local_size(rule, strategy, mesh, 1, SP_SEQUENCE_DIM) *
                  (rule->band ? sp_band_share(rule, queries) : 1),
        .bytes = bytes,
        .is_backward = is_backward};
    const sp_tiled_seconds seconds = sp_price_tiles(network->cluster, site, work);
    return fmax(seconds.device, seconds.host);
}

/* One pass of the op, which does `times` the forward's flops. */
static double pass_seconds(const sp_network *network, const sp_op_site *site,
                           const sp_strategy *strategy, double times, double bytes)
{
    const sp_rule *rule = site->rule;
    const sp_mesh *mesh = &network->mesh;
    const sp_dtype dtype = rule->output_count ? site->outputs[0]->dtype : SP_FLOAT32;
    if (rule->sequence && rule->sequence->always_holds_scores)
        return tiled_seconds(network, site, strategy, times > 1, bytes);
    const double flops = times * local_flops(rule, strategy, mesh);
    if (rule->kernel == SP_KERNEL_FUSED_ATTENTION) {
        const sp_attention_shape shape = {flops, rule->flop_share,
                                          .keys = local_size(rule, strategy, mesh, 1, 2),
                                          .width = local_size(rule, strategy, mesh, 0, 3)};
        return sp_attention_seconds(network->cluster, shape, dtype, bytes);
    }
    if (rule->kernel != SP_KERNEL_PRODUCT)
        return sp_kernel_seconds(network->cluster, flops, dtype, bytes);
    const sp_product *product = &rule->product;
    const sp_factor_set own = ~(product->batch | product->contracted);
    const sp_product_shape shape = {
        flops,
        sp_local_points(rule, strategy, mesh,
                        own & sp_factors_of_tensor(&rule->operands[product->left])),
        sp_local_points(rule, strategy, mesh,
                        own & sp_factors_of_tensor(&rule->operands[product->right])),
        sp_local_points(rule, strategy, mesh, product->contracted)};
    return sp_product_seconds(network->cluster, shape, dtype, bytes);
}

/* A product's gradient is one such product for each of its two sides. Attention has two products,
 * and computes the first again. */
static double backward_work(const sp_rule *rule, int gradient_count)
{
    return rule->kernel == SP_KERNEL_FUSED_ATTENTION ? 2.5 : (double)sp_min(gradient_count, 2);
}

/* A sum of two alike terms hands each its own gradient. */
static bool hands_gradient_on(const sp_op_site *site, const sp_strategy *strategy)
{
    if (!sp_rule_adds_two_terms(site->rule))
        return false;
    for (int i = 0; i < 2; i++)
        if (strategy->operands[i].gradient &&
            (site->operands[i]->dtype != site->outputs[0]->dtype ||
             strategy->operands[i].layout->elements != strategy->outputs[0].layout->elements))
            return false;
    return true;
}

void sp_cost_strategy(const sp_network *network, const sp_op_site *site, sp_strategy *strategy)
{
    const sp_rule *rule = site->rule;
    if (rule->routing) {
        sp_cost_routed(network, site, strategy);
        return;
    }
    const bool has_backward = sp_site_has_backward(site);
    const sp_op_traffic moved = sp_count_traffic(network, site, strategy);

    const bool has_kernels = !sp_is_fused_away(network->cluster, rule);
    if (has_kernels && !site->is_view)
        strategy->forward_seconds = pass_seconds(network, site, strategy, 1, moved.forward);
    if (has_kernels && has_backward && !site->is_whole_view && !hands_gradient_on(site, strategy))
        strategy->backward_seconds = pass_seconds(
            network, site, strategy, backward_work(rule, moved.gradient_count), moved.backward);

    for (int i = 0; i < rule->exchange_count; i++) {
        const sp_exchange *exchange = &rule->exchanges[i];
        sp_step step;
        if ((exchange->backward && !has_backward) ||
            !sp_exchange_step(network, rule, strategy, exchange, &step))
            continue;
        *(exchange->backward ? &strategy->backward_seconds : &strategy->forward_seconds) +=
            step.seconds;
        strategy->exchange_seconds += step.seconds;
        strategy->sync = true;
    }
}
