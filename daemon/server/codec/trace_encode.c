#include "daemon/server/codec/trace_encode.h"

#include "base/json_writer.h"
#include "base/text.h"
#include "daemon/planner/program/simulate.h"

enum { HOST_LINK_THREAD = SP_LINKS + SP_MAX_AXES };
static const double MICROSECONDS = 1e6;
static const char *const PASSES[] = {"forward", "backward", "recompute"};
static const char *const COLLECTIVES[] = {
    "", "slice", "gather", "all_to_all", "permute", "reduce_scatter", "all_reduce", "make_partial"};

static void begin_event(sp_json *json, const char *phase, const char *name, int thread)
{
    sp_json_begin_object(json, NULL);
    sp_json_string(json, "ph", phase);
    sp_json_string(json, "name", name);
    sp_json_int(json, "pid", 1);
    sp_json_int(json, "tid", thread + 1);
}

static void end_event(sp_json *json)
{
    sp_json_end_object(json);
    sp_json_end_object(json);
}

static void name_thread(sp_json *json, int thread, const char *name)
{
    begin_event(json, "M", "thread_name", thread);
    sp_json_begin_object(json, "args");
    sp_json_string(json, "name", name);
    end_event(json);
}

static void write_memory(sp_json *json, const sp_event *event)
{
    begin_event(json, "C", "memory", SP_COMPUTE);
    sp_json_double(json, "ts", event->start * MICROSECONDS);
    sp_json_begin_object(json, "args");
    for (int kind = 0; kind < SP_MEMORY_KINDS; kind++)
        sp_json_int(json, sp_memory_kind_name(kind), event->memory.bytes[kind]);
    end_event(json);
}

static const char *subject_of(sp_arena *arena, const sp_work_order *order, sp_action action)
{
    const sp_plan *plan = order->plan;
    const sp_graph *graph = plan->graph;
    if (action.kind == SP_RUN_NODE)
        return graph->nodes[action.subject].name;
    if (action.kind == SP_REDISTRIBUTE)
        return graph->values[plan->redistributions.items[action.subject].value].name;
    if (action.kind == SP_RUN_LOOP)
        return sp_format(arena, "loop from %s",
                         graph->nodes[order->local.steps[action.subject].origin].name);
    return sp_format(arena, "bucket %d", action.subject);
}

static void write_span(sp_json *json, const sp_work_order *order, const sp_event *event)
{
    sp_arena *arena = sp_json_arena(json);
    const sp_collective *collective = &event->collective;
    const char *name =
        subject_of(arena, order, collective->kind ? collective->action : event->action);
    if (collective->kind)
        name = sp_format(arena, "%s%s: %s", event->track == SP_COMPUTE ? "wait for " : "",
                         COLLECTIVES[collective->kind], name);
    const int axis = event->track == SP_LINKS ? __builtin_ctz(collective->axes) : 0;
    begin_event(json, "X", name, (int)event->track + axis);
    sp_json_string(json, "cat", PASSES[event->pass]);
    sp_json_double(json, "ts", event->start * MICROSECONDS);
    sp_json_double(json, "dur", event->seconds * MICROSECONDS);
    sp_json_begin_object(json, "args");
    sp_json_int(json, "microbatch", event->microbatch);
    if (event->track == SP_LINKS) {
        sp_json_string(json, "collective", COLLECTIVES[collective->kind]);
        sp_json_int(json, "bytes", collective->bytes);
        sp_json_begin_array(json, "axes");
        SP_EACH_AXIS (each, collective->axes)
            sp_json_int(json, NULL, each);
        sp_json_end_array(json);
    } else if (event->track == SP_COMPUTE && event->action.kind == SP_RUN_NODE) {
        const sp_node *node = &order->plan->graph->nodes[event->action.subject];
        sp_json_string(json, "op", node->op_name);
        sp_json_string(json, "module", node->module);
        sp_json_string(json, "strategy",
                       sp_strategy_of_node(order->plan, event->action.subject)->name);
    }
    end_event(json);
}

static void write_host_copy(sp_json *json, const sp_event *event)
{
    const bool waits = event->track == SP_COMPUTE;
    begin_event(json, "X",
                sp_format(sp_json_arena(json), "%soffload: block %d", waits ? "wait for " : "",
                          event->copy->block),
                waits ? SP_COMPUTE : HOST_LINK_THREAD);
    sp_json_string(json, "cat", "offload");
    sp_json_double(json, "ts", event->start * MICROSECONDS);
    sp_json_double(json, "dur", event->seconds * MICROSECONDS);
    sp_json_begin_object(json, "args");
    sp_json_int(json, "microbatch", event->microbatch);
    sp_json_int(json, "bytes", event->copy->bytes);
    end_event(json);
}

const char *sp_trace_encode(sp_arena *arena, const sp_work_order *order)
{
    sp_plan plan = *order->plan;
    sp_event_list events = {0};
    sp_simulate(arena, order, &plan, &events);
    sp_json *json = sp_json_create(arena, false);
    sp_json_begin_object(json, NULL);
    sp_json_string(json, "displayTimeUnit", "ms");
    sp_json_begin_array(json, "traceEvents");
    name_thread(json, SP_HOST, "host");
    name_thread(json, SP_COMPUTE, "compute");
    for (int axis = 0; axis < plan.mesh.axis_count; axis++)
        name_thread(json, SP_LINKS + axis, sp_format(arena, "links of mesh axis %d", axis));
    if (plan.offloaded_bytes)
        name_thread(json, HOST_LINK_THREAD, "link to the host's memory");
    for (const sp_event *event = events.items; event < events.items + events.count; event++) {
        if (event->track == SP_MEMORY)
            write_memory(json, event);
        else if (event->copy)
            write_host_copy(json, event);
        else if (event->seconds > 0 || event->track == SP_LINKS)
            write_span(json, order, event);
    }
    sp_json_end_array(json);
    sp_json_end_object(json);
    return sp_json_text(json);
}
