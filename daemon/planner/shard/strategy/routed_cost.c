#include "daemon/planner/shard/strategy/routed_cost.h"

#include "base/checked.h"
#include "daemon/planner/shard/strategy/op_cost.h"

#include <math.h>

enum {
    COUNT_BYTES = 4,
    /* The small kernels that sort the rows and count them, and the passes that those make. */
    SORTING_KERNELS = 10,
    SORTING_ROW_BYTES = 128,
};

sp_axis_set sp_routed_axes(const sp_rule *rule, const sp_split *splits, int split_count)
{
    sp_axis_set tokens = 0, experts = 0;
    for (const sp_split *split = splits; split < splits + split_count; split++)
        for (int i = 0; i < split->axis_count; i++) {
            tokens |= (unsigned)(split->factor == rule->routing->tokens) << split->axes[i];
            experts |= (unsigned)(split->factor == rule->routing->experts) << split->axes[i];
        }
    return tokens & experts;
}

static int64_t local_size(const sp_rule *rule, const sp_strategy *strategy, const sp_mesh *mesh,
                          int factor)
{
    return factor < 0 ? 0 : sp_local_points(rule, strategy, mesh, (sp_factor_set)1 << factor);
}

sp_routed_shard sp_routed_shard_of(const sp_rule *rule, const sp_strategy *strategy,
                                   const sp_mesh *mesh)
{
    const sp_routing *routing = rule->routing;
    return (sp_routed_shard){
        .tokens = local_size(rule, strategy, mesh, routing->tokens),
        .experts = local_size(rule, strategy, mesh, routing->experts),
        .width = local_size(rule, strategy, mesh, routing->width),
        .rerun = strategy->expert_rerun,
        .ranks = sp_mesh_group_size(mesh,
                                    sp_routed_axes(rule, strategy->splits, strategy->split_count))};
}

/* `busiest` and `all` count what ranks send to themselves too. */
static sp_step all_to_all(const sp_network *network, sp_axis_set axes, double busiest, double all)
{
    const struct sp_group *group = &network->group[axes];
    const double leaving = (double)(group->size - 1) / group->size;
    const double bytes = round(all * leaving);
    return (sp_step){.kind = SP_STEP_ALL_TO_ALL,
                     .axes = axes,
                     .bytes = bytes < (double)INT64_MAX ? (int64_t)bytes : INT64_MAX,
                     .seconds = group->latency_seconds +
                                busiest * leaving / group->all_to_all_bytes_per_second};
}

int sp_routed_exchanges(const sp_network *network, const sp_op_site *site,
                        const sp_strategy *strategy, bool is_backward,
                        sp_step steps[SP_MOST_ROUTED_EXCHANGES])
{
    const sp_rule *rule = site->rule;
    const sp_routing *routing = rule->routing;
    const sp_axis_set axes = sp_routed_axes(rule, strategy->splits, strategy->split_count);
    if (!axes || (is_backward && !sp_site_has_backward(site)))
        return 0;
    const sp_routed_shard shard = sp_routed_shard_of(rule, strategy, &network->mesh);
    const sp_axis_set all = (1U << network->mesh.axis_count) - 1;
    const sp_axis_set by_expert = sp_axes_splitting(strategy, (sp_factor_set)1 << routing->experts);
    const sp_axis_set by_token = sp_axes_splitting(strategy, (sp_factor_set)1 << routing->tokens);
    /* The bytes are those of tokens that choose all experts equally often. */
    const double rows = (double)rule->factors[routing->tokens].size.value *
                        (double)routing->choices *
                        network->group[all & ~by_token & ~by_expert].size;
    const double busiest = fmax(sp_rows_sent(rule, shard), sp_rows_received(rule, shard));
    const sp_step there =
        all_to_all(network, axes, busiest * routing->input_bytes, rows * routing->input_bytes);
    const sp_step back =
        all_to_all(network, axes, busiest * routing->result_bytes, rows * routing->result_bytes);
    int count = 0;
    if (is_backward) {
        if (routing->body->result_has_gradient)
            steps[count++] = back;
        if (shard.rerun)
            steps[count++] = there;
        if (routing->input_has_gradient)
            steps[count++] = there;
        return count;
    }
    const double counts = (double)routing->body->experts * (double)shard.ranks *
                          network->group[all & ~by_expert].size;
    steps[count++] = all_to_all(network, axes, (double)(shard.experts * shard.ranks) * COUNT_BYTES,
                                counts * COUNT_BYTES);
    steps[count++] = there;
    steps[count++] = back;
    return count;
}

static int64_t shard_of_width(const sp_rule *rule, sp_routed_shard shard, int64_t size,
                              bool is_wide)
{
    return is_wide ? size / rule->factors[rule->routing->width].size.value * shard.width : size;
}

static double product_seconds(const sp_cluster *cluster, const sp_rule *rule, sp_routed_shard shard,
                              const sp_body_kernel *kernel, int times, double row_traffic)
{
    const double rows = sp_rows_received(rule, shard);
    sp_product_shape shape = {
        .rows = (int64_t)ceil(rows / (double)shard.experts),
        .columns = shard_of_width(rule, shard, kernel->columns, kernel->has_wide_columns),
        .depth = shard_of_width(rule, shard, kernel->depth, kernel->has_wide_depth)};
    shape.flops = 2 * times * rows * (double)shape.columns * (double)shape.depth;
    const double matrices = times * sp_shard_parameter_bytes(rule, shard, kernel->matrices);
    return sp_product_seconds(cluster, shape, rule->routing->parameters[kernel->matrices]->dtype,
                              row_traffic + matrices);
}

static double kernel_seconds(const sp_cluster *cluster, const sp_rule *rule, sp_routed_shard shard,
                             const sp_body_kernel *kernel, bool is_backward)
{
    const int times = is_backward ? kernel->gradient_count : 1;
    const double bytes =
        sp_rows_received(rule, shard) *
        sp_shard_row_bytes(rule, shard, is_backward ? kernel->backward : kernel->forward);
    if (!times || !(bytes > 0))
        return 0;
    return kernel->matrices < 0 ? sp_memory_seconds(cluster, bytes)
                                : product_seconds(cluster, rule, shard, kernel, times, bytes);
}

static double body_seconds(const sp_cluster *cluster, const sp_rule *rule, sp_routed_shard shard,
                           bool is_backward)
{
    const sp_expert_body *body = rule->routing->body;
    double seconds = 0;
    for (int k = 0; k < body->kernel_count; k++)
        seconds += kernel_seconds(cluster, rule, shard, &body->kernels[k], is_backward);
    return seconds;
}

/* Of rows of `row_bytes` between the tokens' order and the body's, in either direction. */
static double carrying_seconds(const sp_cluster *cluster, const sp_rule *rule,
                               sp_routed_shard shard, double row_bytes, bool gathers)
{
    const double sent = sp_rows_sent(rule, shard);
    double seconds =
        sp_memory_seconds(cluster, (sent + (gathers ? sent : (double)shard.tokens)) * row_bytes);
    if (shard.ranks > 1 && shard.experts > 1)
        seconds += sp_memory_seconds(cluster, 2 * sp_rows_received(rule, shard) * row_bytes);
    /* A row of zeros is appended, which stands for other ranks' experts. */
    if (!gathers && shard.ranks * shard.experts < rule->routing->body->experts)
        seconds += sp_memory_seconds(cluster, 2 * sent * row_bytes);
    return seconds;
}

static double forward_seconds(const sp_cluster *cluster, const sp_rule *rule, sp_routed_shard shard)
{
    const sp_routing *routing = rule->routing;
    const double rows = (double)shard.tokens * (double)routing->choices;
    const int sorts = shard.ranks > 1 && shard.experts > 1 ? 2 : 1;
    return sorts * SORTING_KERNELS *
               sp_memory_seconds(cluster, rows * SORTING_ROW_BYTES / SORTING_KERNELS) +
           carrying_seconds(cluster, rule, shard, routing->input_bytes, true) +
           body_seconds(cluster, rule, shard, false) +
           carrying_seconds(cluster, rule, shard, routing->result_bytes, false);
}

static double rerun_seconds(const sp_cluster *cluster, const sp_rule *rule, sp_routed_shard shard)
{
    const sp_expert_body *body = rule->routing->body;
    double seconds = carrying_seconds(cluster, rule, shard, rule->routing->input_bytes, true);
    for (int k = 0; k < body->last_product; k++)
        if (body->kernels[k].matrices < 0 || shard.rerun == SP_EXPERTS_RERUN_PRODUCTS)
            seconds += kernel_seconds(cluster, rule, shard, &body->kernels[k], false);
    return seconds;
}

static double backward_seconds(const sp_cluster *cluster, const sp_rule *rule,
                               sp_routed_shard shard)
{
    const sp_routing *routing = rule->routing;
    const double results = sp_rows_sent(rule, shard) * routing->result_bytes;
    /* The gradient's rows are weighted. A weight's gradient is the sum of a product of two rows. */
    double seconds = carrying_seconds(cluster, rule, shard, routing->result_bytes, true) +
                     sp_memory_seconds(cluster, 2 * results) +
                     body_seconds(cluster, rule, shard, true);
    if (shard.rerun)
        seconds += rerun_seconds(cluster, rule, shard);
    if (routing->weights_have_gradient)
        seconds += sp_memory_seconds(cluster, 3 * results) + sp_memory_seconds(cluster, results);
    if (routing->input_has_gradient)
        seconds += carrying_seconds(cluster, rule, shard, routing->input_bytes, false);
    return seconds;
}

void sp_cost_routed(const sp_network *network, const sp_op_site *site, sp_strategy *strategy)
{
    const sp_routed_shard shard = sp_routed_shard_of(site->rule, strategy, &network->mesh);
    strategy->forward_seconds = forward_seconds(network->cluster, site->rule, shard);
    strategy->backward_seconds =
        sp_site_has_backward(site) ? backward_seconds(network->cluster, site->rule, shard) : 0;
    strategy->exchange_seconds = 0;
    for (int is_backward = 0; is_backward < 2; is_backward++) {
        sp_step steps[SP_MOST_ROUTED_EXCHANGES];
        const int count = sp_routed_exchanges(network, site, strategy, is_backward, steps);
        for (int i = 0; i < count; i++) {
            *(is_backward ? &strategy->backward_seconds : &strategy->forward_seconds) +=
                steps[i].seconds;
            strategy->exchange_seconds += steps[i].seconds;
            strategy->sync = true;
        }
    }
}
