#include "daemon/planner/program/update_memory.h"

#include "base/checked.h"
#include "daemon/planner/shard/strategy/flow.h"

static int state_dtype_bytes(const sp_plan_settings *settings, sp_dtype dtype)
{
    return sp_dtype_bytes(settings->optimizer_dtype ? settings->optimizer_dtype : dtype);
}

int sp_state_element_bytes(const sp_plan_settings *settings, sp_dtype dtype)
{
    return settings->optimizer_states * state_dtype_bytes(settings, dtype);
}

/* The foreach kernels make every denominator first, and then work on those in place. */
int sp_update_element_bytes(const sp_plan_settings *settings, sp_dtype dtype)
{
    return settings->cluster.is_gpu && settings->update_temporaries
               ? state_dtype_bytes(settings, dtype)
               : 0;
}

int64_t sp_update_bytes(const sp_work_order *order)
{
    const sp_plan *plan = order->plan;
    const sp_plan_settings *settings = plan->settings;
    int64_t all_at_once = 0, one_by_one = 0, previous = 0, largest_state = 0, largest = 0;
    for (int v = 0; v < plan->graph->value_count; v++) {
        const sp_value *value = &plan->graph->values[v];
        if (value->kind != SP_VALUE_PARAMETER || !plan->flow->values[v].has_gradient)
            continue;
        const int64_t elements = sp_min(sp_local_elements(&order->local.tensors[v]), SP_MOST_BYTES);
        const int64_t bytes = elements * state_dtype_bytes(settings, value->stored_dtype);
        all_at_once = sp_saturating_add(
            all_at_once, elements * sp_update_element_bytes(settings, value->stored_dtype));
        /* The loop's variable still holds the denominator before. */
        if (settings->update_temporaries)
            one_by_one = sp_max(one_by_one, previous + settings->update_temporaries * bytes);
        previous = bytes;
        largest_state = sp_max(largest_state, bytes * settings->optimizer_states);
        largest =
            sp_max(largest, elements * sp_update_element_bytes(settings, value->stored_dtype));
    }
    /* Offloaded state comes in parts, none larger than the largest parameter's. */
    const int64_t on_gpu = plan->offloads_optimizer ? largest : all_at_once;
    return sp_min(sp_saturating_add(settings->cluster.is_gpu ? on_gpu : one_by_one,
                                    plan->offloads_optimizer ? largest_state : 0),
                  SP_MOST_BYTES);
}
