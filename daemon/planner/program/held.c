#include "daemon/planner/program/held.h"

bool sp_may_hold_parameters(const sp_plan_settings *settings)
{
    return settings->hold_parameters != SP_NEVER && settings->microbatches > 1 &&
           !settings->inference && settings->gather_again != SP_ALWAYS &&
           !settings->cluster.runs_compiled;
}

bool sp_can_hold_sum(const sp_layout *gradient)
{
    sp_layout summed = *gradient;
    SP_EACH_AXIS (axis, sp_layout_axes(gradient, SP_PARTIAL))
        summed.axis[axis] = (sp_placement){0};
    /* It lies in `.grad`, and a DTensor cannot cut unevenly by whole heads. */
    SP_EACH_AXIS (axis, sp_layout_axes(gradient, SP_SPLIT))
        if (gradient->axis[axis].inner != 1)
            return false;
    return sp_layout_axes(gradient, SP_PARTIAL) && sp_layout_is_storable(&summed);
}

sp_dtype sp_held_sum_dtype(const sp_plan_settings *settings, const sp_value *parameter)
{
    const sp_dtype reduced =
        settings->reduce_dtype ? settings->reduce_dtype : parameter->meta->dtype;
    /* Many small terms vanish from a sum in 16 bits. Earlier runtimes do not widen it. */
    const bool widens = settings->graph_version >= 2 &&
                        sp_dtype_bytes(parameter->stored_dtype) > sp_dtype_bytes(reduced);
    return widens ? parameter->stored_dtype : reduced;
}

bool sp_verify_held(const sp_plan *plan, int redistribution, sp_error *error)
{
    const sp_redistribution *edge = &plan->redistributions.items[redistribution];
    if (!edge->held)
        return true;
    if (plan->graph->values[edge->value].kind != SP_VALUE_PARAMETER || edge->source >= 0 ||
        !plan->conversions.items[edge->conversion].forward.step_count)
        return sp_fail(error, SP_INVALID, "only a gathered parameter can be held");
    if (edge->gather_again || edge->recomputed)
        return sp_fail(error, SP_INVALID, "it is held, and yet gathered again");
    return sp_may_hold_parameters(plan->settings) ||
           sp_fail(error, SP_INVALID, "it is held, which the plan's options rule out");
}
