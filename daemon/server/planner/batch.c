#include "daemon/server/planner/batch.h"

#include "base/advice.h"
#include "daemon/planner/summary/work.h"

#include <string.h>

static const sp_symbol *symbol_that_is(const sp_symbols *symbols, sp_size size)
{
    for (int i = 0; i < sp_symbol_count(symbols) && size.expr; i++)
        if (sp_size_same(sp_symbol_at(symbols, i)->size, size))
            return sp_symbol_at(symbols, i);
    return NULL;
}

bool sp_is_batch_symbol(const sp_batched_source *batched, const char *name)
{
    for (int i = 0; i < batched->symbols.count; i++)
        if (strcmp(batched->symbols.items[i], name) == 0)
            return true;
    return false;
}

bool sp_find_batch(sp_arena *arena, const sp_source *source, const sp_graph_options *options,
                   const sp_graph *graph, sp_batched_source *batched, sp_error *error)
{
    const int batch = sp_batch_input(graph);
    if (batch < 0)
        return sp_fail(error, SP_INVALID, "global_batch: no input of the graph has rows");
    const sp_size rows = graph->values[batch].meta->shape.dim[0];
    if (!symbol_that_is(graph->symbols, rows))
        return sp_fail(error, SP_INVALID,
                       "global_batch: the batch of '%s' is fixed at %lld, so no size of microbatch "
                       "can be chosen; give microbatches instead. " SP_HOW_TO_EXPORT_ANY_BATCH,
                       graph->values[batch].name, (long long)rows.value);
    *batched = (sp_batched_source){*source, *options};
    /* Inputs may each have a symbol of their own for it. */
    for (int i = 0; i < graph->input_count; i++) {
        const sp_shape *shape =
            graph->inputs[i] < 0 ? NULL : &graph->values[graph->inputs[i]].meta->shape;
        const sp_symbol *symbol = shape && shape->rank && shape->dim[0].value == rows.value
                                      ? symbol_that_is(graph->symbols, shape->dim[0])
                                      : NULL;
        if (symbol && !sp_is_batch_symbol(batched, symbol->name))
            *SP_PUSH(arena, &batched->symbols) = symbol->name;
    }
    /* An export starts a range at 2 only because it traced no case of one row. */
    sp_source_symbol *symbols =
        sp_copy(arena, source->symbols, (size_t)source->symbol_count, sizeof *symbols);
    for (int i = 0; i < source->symbol_count; i++)
        if (symbols[i].low == 2 && sp_is_batch_symbol(batched, symbols[i].name))
            symbols[i].low = 1;
    batched->source.symbols = symbols;
    return true;
}

bool sp_graph_of_rows(sp_arena *arena, const sp_batched_source *batched, int64_t rows,
                      const sp_graph **graph, sp_error *error)
{
    SP_LIST(sp_binding) bindings = {0};
    for (int i = 0; i < batched->options.binding_count; i++)
        if (!sp_is_batch_symbol(batched, batched->options.bindings[i].symbol))
            *SP_PUSH(arena, &bindings) = batched->options.bindings[i];
    for (int i = 0; i < batched->symbols.count; i++)
        *SP_PUSH(arena, &bindings) = (sp_binding){batched->symbols.items[i], rows};
    sp_graph_options options = batched->options;
    options.bindings = bindings.items;
    options.binding_count = bindings.count;
    return sp_graph_build(arena, &batched->source, &options, graph, error) ||
           sp_fail_in(error, "with microbatches of %lld rows", (long long)rows);
}
