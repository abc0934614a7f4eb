#include "daemon/planner/shard/space/memory_owners.h"

#include "base/checked.h"

#include <limits.h>

typedef struct ledger {
    sp_arena *arena;
    const sp_flow *flow;
    const bool *must_share;
    bool brief_copies;
    sp_memory_owners *owners;
    int *paid_until; /* by value: somebody upstream pays for the memory that it views */
} ledger;

/* Takes over the payments until `end`. */
static sp_interval pay_until(int *paid_until, int start, int end)
{
    const sp_interval span = {sp_max(*paid_until, start), end};
    *paid_until = sp_max(*paid_until, end);
    return span;
}

static sp_charge charge_reader(ledger *l, int v, const sp_reader *reader, int paid_until)
{
    const sp_graph *graph = l->flow->graph;
    sp_charge charge = {.if_copied = {reader->time, sp_min(reader->end, paid_until)}};
    if (!l->brief_copies && !sp_lives_into_backward(graph, charge.if_copied.end))
        charge.if_copied = (sp_interval){0};
    const bool is_view = reader->kind == SP_READ_BY_NODE && reader->operand == 0 &&
                         l->flow->sites[reader->index].is_view;
    /* The bytes of a slice or an expansion say nothing of the memory behind it. */
    if (!is_view || !l->flow->sites[reader->index].is_whole_view)
        charge.always = pay_until(&paid_until, reader->time, reader->end);
    for (int i = 0; is_view && i < graph->nodes[reader->index].output_count; i++) {
        const int view = graph->nodes[reader->index].outputs[i];
        l->paid_until[view] = paid_until;
        l->owners[view].born = l->owners[v].born;
    }
    return charge;
}

static void assign(ledger *l, int v)
{
    const sp_value *value = &l->flow->graph->values[v];
    const sp_value_flow *flow = &l->flow->values[v];
    const sp_reader *readers = flow->readers.items;
    const int count = flow->readers.count;
    sp_memory_owners *owners = &l->owners[v];
    int paid_until = l->paid_until[v];
    owners->producer = pay_until(&paid_until, sp_max(value->producer, 0),
                                 sp_max(flow->producer_end, count ? readers[0].time : 0));
    owners->readers = SP_NEW(l->arena, sp_charge, count);
    if (!count)
        return;

    int heir = 0, others_end = 0;
    for (int r = 1; r < count; r++) {
        const bool outlasts = readers[r].end >= readers[heir].end;
        others_end = sp_max(others_end, readers[outlasts ? heir : r].end);
        heir = outlasts ? r : heir;
    }
    owners->is_shared = count > 1 || value->kind == SP_VALUE_PARAMETER || l->must_share[v];
    if (owners->is_shared) {
        owners->shared.if_copied =
            (sp_interval){readers[0].time, sp_min(readers[heir].end, paid_until)};
        owners->shared.always =
            pay_until(&paid_until, readers[0].time, sp_max(others_end, readers[heir].time));
    }
    for (int r = 0; r < count; r++)
        owners->readers[r] = charge_reader(l, v, &readers[r], r == heir ? paid_until : INT_MAX);
    /* A parameter's only reader takes the shared copy as it is. */
    if (count == 1 && value->kind == SP_VALUE_PARAMETER)
        owners->readers[0].if_copied = (sp_interval){0};
}

const sp_memory_owners *sp_assign_memory_owners(sp_arena *arena, const sp_flow *flow,
                                                const bool *must_share, bool brief_copies)
{
    const sp_graph *graph = flow->graph;
    ledger l = {arena,
                flow,
                must_share,
                brief_copies,
                SP_NEW(arena, sp_memory_owners, graph->value_count),
                SP_NEW(arena, int, graph->value_count)};
    for (int v = 0; v < graph->value_count; v++)
        l.owners[v].born = graph->values[v].producer;
    for (int v = 0; v < graph->value_count; v++)
        if (graph->values[v].producer < 0)
            assign(&l, v);
    for (int n = 0; n < graph->node_count; n++)
        for (int i = 0; i < graph->nodes[n].output_count; i++)
            assign(&l, graph->nodes[n].outputs[i]);
    return l.owners;
}
