/* shardplan trace */
#include "base/text.h"
#include "client/cli/analysis/commands.h"
#include "client/cli/analysis/regions.h"
#include "client/cli/meta/graph_argument.h"
#include "client/cli/table.h"

#include <inttypes.h>

typedef Shardplan__V1__PlanNames plan_names;

enum { MOST_SHOWN = 4 };

static const char *tensor_name(const plan_names *names, uint32_t tensor)
{
    return sp_listed_name(names->tensors, names->n_tensors, tensor);
}

static const char *node_name(const plan_names *names, uint32_t node)
{
    return sp_listed_name(names->nodes, names->n_nodes, node);
}

/* The trace's regions are alternatives; this lists them one after the other. */
static Shardplan__V1__Chunking list_regions(sp_arena *arena,
                                            const Shardplan__V1__TraceResponse *trace)
{
    Shardplan__V1__Chunking listed = SHARDPLAN__V1__CHUNKING__INIT;
    listed.n_steps = listed.n_regions = trace->n_regions;
    listed.regions = trace->regions;
    listed.steps = sp_messages_new(arena, &shardplan__v1__chunk_step__descriptor, listed.n_steps);
    for (size_t r = 0; r < listed.n_steps; r++) {
        listed.steps[r]->kind_case = SHARDPLAN__V1__CHUNK_STEP__KIND_REGION;
        listed.steps[r]->region = (uint32_t)r;
    }
    return listed;
}

static void write_sources(sp_json *json, const char *key,
                          Shardplan__V1__TracedDim__Source *const *sources, size_t count,
                          const plan_names *names)
{
    sp_json_begin_array(json, key);
    for (size_t i = 0; i < count; i++) {
        sp_json_begin_object(json, NULL);
        sp_json_string(json, "tensor", tensor_name(names, sources[i]->tensor));
        sp_json_uint(json, "dim", sources[i]->dim);
        sp_json_end_object(json);
    }
    sp_json_end_array(json);
}

static void write_dim(sp_json *json, const Shardplan__V1__TracedDim *dim, const plan_names *names)
{
    sp_json_begin_object(json, NULL);
    sp_json_int(json, "size", dim->size);
    write_sources(json, "sources", dim->sources, dim->n_sources, names);
    sp_json_begin_array(json, "computed_by");
    for (size_t i = 0; i < dim->n_computed_by; i++)
        sp_json_string(json, NULL, node_name(names, dim->computed_by[i]));
    sp_json_end_array(json);
    sp_json_end_object(json);
}

/* An older daemon's answer has none. */
static bool has_indices(const Shardplan__V1__TraceResponse *trace)
{
    for (size_t t = 0; t < trace->n_tensors; t++)
        if (trace->tensors[t]->n_dims)
            return trace->tensors[t]->dims[0]->index != 0;
    return true;
}

static void write_indices(sp_json *json, const Shardplan__V1__TracedTensor *tensor,
                          const plan_names *names, bool with_origins)
{
    sp_json_begin_array(json, "indices");
    for (size_t d = 0; d < tensor->n_dims; d++)
        sp_json_uint(json, NULL, tensor->dims[d]->index);
    sp_json_end_array(json);
    if (!with_origins)
        return;
    sp_json_begin_array(json, "origins");
    for (size_t d = 0; d < tensor->n_dims; d++)
        write_sources(json, NULL, tensor->dims[d]->origins, tensor->dims[d]->n_origins, names);
    sp_json_end_array(json);
}

static void write_trace(sp_json *json, const Shardplan__V1__TraceResponse *trace, bool with_origins)
{
    sp_json_begin_object(json, NULL);
    sp_json_begin_object(json, "tensors");
    for (size_t t = 0; t < trace->n_tensors; t++) {
        const Shardplan__V1__TracedTensor *tensor = trace->tensors[t];
        sp_json_begin_object(json, tensor_name(trace->names, tensor->tensor));
        if (tensor->producer < 0)
            sp_json_null(json, "producer");
        else
            sp_json_string(json, "producer", node_name(trace->names, (uint32_t)tensor->producer));
        sp_json_begin_array(json, "dims");
        for (size_t d = 0; d < tensor->n_dims; d++)
            write_dim(json, tensor->dims[d], trace->names);
        sp_json_end_array(json);
        if (has_indices(trace))
            write_indices(json, tensor, trace->names, with_origins);
        sp_json_end_object(json);
    }
    sp_json_end_object(json);
    const Shardplan__V1__Chunking regions = list_regions(sp_json_arena(json), trace);
    sp_json_regions(json, "regions", &regions, trace->names);
    sp_json_bool(json, "cached", trace->cached);
    sp_json_double(json, "analysis_seconds", trace->analysis_seconds);
    sp_json_end_object(json);
}

static void add_list_cell(sp_table *table, const sp_text *shown, size_t count)
{
    if (count > MOST_SHOWN)
        sp_table_cell(table, "%s and %zu more", sp_text_string(shown), count - MOST_SHOWN);
    else
        sp_table_cell(table, "%s", count ? sp_text_string(shown) : "-");
}

static void add_dim_cells(sp_arena *arena, sp_table *table, const Shardplan__V1__TracedDim *dim,
                          const plan_names *names, bool with_origins)
{
    Shardplan__V1__TracedDim__Source *const *from = with_origins ? dim->origins : dim->sources;
    const size_t from_count = with_origins ? dim->n_origins : dim->n_sources;
    sp_text sources = {arena}, nodes = {arena};
    for (size_t i = 0; i < from_count && i < MOST_SHOWN; i++)
        sp_text_printf(&sources, "%s%s:%u", i ? ", " : "", tensor_name(names, from[i]->tensor),
                       from[i]->dim);
    for (size_t i = 0; i < dim->n_computed_by && i < MOST_SHOWN; i++)
        sp_text_printf(&nodes, "%s%s", i ? ", " : "", node_name(names, dim->computed_by[i]));
    sp_table_cell(table, "%" PRId64, dim->size);
    sp_table_cell(table, "%s", dim->index ? sp_format(arena, "%u", dim->index) : "-");
    add_list_cell(table, &sources, from_count);
    add_list_cell(table, &nodes, dim->n_computed_by);
}

static void print_trace(sp_cli *cli, const Shardplan__V1__TraceResponse *trace)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_table *table = sp_table_create(cli, "tensor|>dim|>size|>index|comes from|computed over by");
    for (size_t t = 0; t < trace->n_tensors; t++) {
        const Shardplan__V1__TracedTensor *tensor = trace->tensors[t];
        for (size_t d = 0; d < tensor->n_dims; d++) {
            sp_table_cell(table, "%s", d ? "" : tensor_name(trace->names, tensor->tensor));
            sp_table_cell(table, "%zu", d);
            add_dim_cells(arena, table, tensor->dims[d], trace->names, sp_cli_has(cli, "origins"));
        }
    }
    sp_table_print(table, 0);
    if (trace->n_regions == 0) {
        sp_cli_print(cli, "\nThe last node cannot run in slices.\n");
        return;
    }
    sp_cli_print(cli, "\nWays to run the last node in slices:\n");
    const Shardplan__V1__Chunking regions = list_regions(arena, trace);
    sp_print_regions(cli, &regions, trace->names, 0);
}

bool sp_run_trace(sp_cli *cli, sp_error *error)
{
    Shardplan__V1__TraceRequest request = SHARDPLAN__V1__TRACE_REQUEST__INIT;
    request.range = sp_cli_node_range(cli);
    request.origins = sp_cli_has(cli, "origins");
    request.no_cache = sp_cli_has(cli, "no-cache");
    if (!sp_cli_graph(cli, &request.graph, &request.graph_options, error))
        return false;
    const Shardplan__V1__TraceResponse *trace =
        sp_cli_call(cli, "/shardplan.v1.Analysis/Trace", &request,
                    &shardplan__v1__trace_response__descriptor, error);
    if (!trace)
        return false;
    if (!trace->names)
        return sp_fail(error, SP_INTERNAL, "the daemon's answer lacks its names");
    if (request.origins && !has_indices(trace))
        return sp_fail(error, SP_UNSUPPORTED, "this daemon does not know --origins; upgrade it");
    if (sp_cli_json(cli))
        write_trace(sp_cli_json(cli), trace, request.origins);
    else
        print_trace(cli, trace);
    return true;
}
