/* shardplan partition */
#include "client/cli/analysis/commands.h"
#include "client/cli/analysis/regions.h"
#include "client/cli/table.h"
#include "client/lib/graph/graph_file.h"

#include <fnmatch.h>
#include <string.h>

typedef Shardplan__V1__PartitionResponse response;

/* All values of a repeated option, each a comma-separated list. */
static char **read_list(const sp_cli *cli, const char *option, size_t *count)
{
    sp_arena *arena = sp_cli_arena(cli);
    SP_LIST(char *) list = {0};
    size_t given;
    char **values = sp_cli_values(cli, option, &given);
    for (size_t i = 0; i < given; i++) {
        for (char *rest = sp_strdup(arena, values[i]); rest;) {
            char *item = sp_trimmed(arena, strsep(&rest, ",\n"));
            if (*item)
                *SP_PUSH(arena, &list) = item;
        }
    }
    *count = (size_t)list.count;
    return list.items;
}

static const char *node_name(const Shardplan__V1__Node *node)
{
    if (*node->name)
        return node->name;
    return node->n_results > 0 && *node->results[0]->name ? node->results[0]->name : node->op;
}

static bool read_mask(sp_cli *cli, Shardplan__V1__PartitionRequest *request, sp_error *error)
{
    const bool none_supported = sp_cli_has(cli, "supported") && request->n_supported == 0;
    if (request->graph->n_bodies == 0 || (!sp_cli_has(cli, "nodes") && !none_supported))
        return true;
    const Shardplan__V1__Body *body = request->graph->bodies[0];
    request->n_mask = body->n_nodes;
    request->mask = SP_NEW(sp_cli_arena(cli), protobuf_c_boolean, body->n_nodes);
    size_t count;
    char **globs = read_list(cli, "nodes", &count);
    for (size_t g = 0; g < count; g++) {
        bool matched = false;
        for (size_t n = 0; n < body->n_nodes; n++) {
            if (fnmatch(globs[g], node_name(body->nodes[n]), 0) != 0)
                continue;
            matched = true;
            request->mask[n] = !none_supported;
        }
        if (!matched)
            return sp_fail(error, SP_NOT_FOUND, "--nodes: no node is named '%s'", globs[g]);
    }
    return true;
}

static bool read_request(sp_cli *cli, Shardplan__V1__PartitionRequest *request, sp_error *error)
{
    if (!sp_cli_has(cli, "supported") && !sp_cli_has(cli, "unsupported") &&
        !sp_cli_has(cli, "nodes"))
        return sp_cli_misused(cli, error, "partition needs --supported, --unsupported or --nodes");
    if (sp_cli_has(cli, "trim") && !sp_cli_has(cli, "non-compute-ops"))
        return sp_cli_misused(cli, error, "--trim needs --non-compute-ops");
    request->supported = read_list(cli, "supported", &request->n_supported);
    request->unsupported = read_list(cli, "unsupported", &request->n_unsupported);
    request->single_node_ops = read_list(cli, "single-node-ops", &request->n_single_node_ops);
    request->non_compute_ops = read_list(cli, "non-compute-ops", &request->n_non_compute_ops);
    request->allow_single_node = sp_cli_has(cli, "allow-single-node");
    request->trim = sp_cli_has(cli, "trim");
    request->no_cache = sp_cli_has(cli, "no-cache");
    request->graph = sp_graph_file_load(sp_cli_arena(cli), sp_cli_argument(cli, 0), error);
    return request->graph && read_mask(cli, request, error);
}

/* The graph after fusing: each node that is left, and each partition in its place. */
static void write_fused(sp_json *json, const response *answer, const Shardplan__V1__Body *body)
{
    sp_json_begin_array(json, "fused");
    size_t written = 0;
    for (size_t i = 0; i < answer->n_order; i++) {
        const size_t node = answer->order[i];
        if (node >= body->n_nodes || node >= answer->n_node_partitions)
            continue;
        const int partition = answer->node_partitions[node];
        if (partition >= 0 && ((size_t)partition != written || written == answer->n_partitions))
            continue;
        sp_json_begin_object(json, NULL);
        if (partition < 0) {
            sp_json_string(json, "node", node_name(body->nodes[node]));
        } else {
            const Shardplan__V1__Partition *fused = answer->partitions[written++];
            sp_json_int(json, "partition", partition);
            sp_json_strings(json, "inputs", fused->inputs, fused->n_inputs);
            sp_json_strings(json, "outputs", fused->outputs, fused->n_outputs);
        }
        sp_json_end_object(json);
    }
    sp_json_end_array(json);
}

static void write_partitions(sp_json *json, const response *answer, const Shardplan__V1__Body *body)
{
    sp_json_begin_object(json, NULL);
    sp_json_begin_array(json, "partitions");
    for (size_t p = 0; p < answer->n_partitions; p++)
        sp_json_strings(json, NULL, answer->partitions[p]->nodes, answer->partitions[p]->n_nodes);
    sp_json_end_array(json);
    write_fused(json, answer, body);
    sp_json_bool(json, "cached", answer->cached);
    sp_json_double(json, "analysis_seconds", answer->analysis_seconds);
    sp_json_end_object(json);
}

static void print_partitions(sp_cli *cli, const response *answer)
{
    sp_table *table = sp_table_create(cli, ">partition|>nodes|first|last|>inputs|>outputs");
    size_t fused = 0;
    for (size_t p = 0; p < answer->n_partitions; p++) {
        const Shardplan__V1__Partition *partition = answer->partitions[p];
        const size_t count = partition->n_nodes;
        sp_table_cell(table, "%zu", p);
        sp_table_cell(table, "%zu", count);
        sp_table_cell(table, "%s", sp_listed_name(partition->nodes, count, 0));
        sp_table_cell(table, "%s", sp_listed_name(partition->nodes, count, count - 1));
        sp_table_cell(table, "%zu", partition->n_inputs);
        sp_table_cell(table, "%zu", partition->n_outputs);
        fused += count;
    }
    if (answer->n_partitions > 0) {
        sp_table_print(table, 0);
        sp_cli_print(cli, "\n");
    }
    sp_cli_print(cli, "%zu partition%s, with %zu of %zu nodes%s\n", answer->n_partitions,
                 answer->n_partitions == 1 ? "" : "s", fused, answer->n_order,
                 fused || sp_cli_has(cli, "allow-single-node")
                     ? ""
                     : "; --allow-single-node also keeps those of one compute node");
}

bool sp_run_partition(sp_cli *cli, sp_error *error)
{
    Shardplan__V1__PartitionRequest request = SHARDPLAN__V1__PARTITION_REQUEST__INIT;
    if (!read_request(cli, &request, error))
        return false;
    const response *answer = sp_cli_call(cli, "/shardplan.v1.Analysis/Partition", &request,
                                         &shardplan__v1__partition_response__descriptor, error);
    if (!answer)
        return false;
    for (size_t w = 0; w < answer->n_warnings; w++)
        sp_cli_warn(cli, "%s", answer->warnings[w]);
    if (sp_cli_json(cli))
        write_partitions(sp_cli_json(cli), answer, request.graph->bodies[0]);
    else
        print_partitions(cli, answer);
    return true;
}
