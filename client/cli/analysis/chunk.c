/* shardplan chunk */
#include "base/text.h"
#include "client/cli/analysis/commands.h"
#include "client/cli/analysis/regions.h"
#include "client/cli/meta/graph_argument.h"
#include "client/cli/router/cluster.h"

#include <string.h>

static bool check_usage(sp_cli *cli, sp_error *error)
{
    if (sp_cli_has(cli, "along"))
        return sp_cli_has(cli, "chunk-size") ||
               sp_cli_misused(cli, error, "--along needs --chunk-size");
    if (sp_cli_has(cli, "chunk-size") || sp_cli_has(cli, "from") || sp_cli_has(cli, "to"))
        return sp_cli_misused(cli, error, "--chunk-size, --from and --to need --along");
    return sp_cli_has(cli, "memory") ||
           sp_cli_misused(cli, error, "chunk needs --memory SIZE, as in --memory 256MiB");
}

static bool read_pin(sp_cli *cli, Shardplan__V1__ChunkRequest *request, sp_error *error)
{
    if (!sp_cli_has(cli, "along"))
        return true;
    sp_arena *arena = sp_cli_arena(cli);
    Shardplan__V1__ChunkRequest__Pin *pin = request->pin =
        sp_message_new(arena, &shardplan__v1__chunk_request__pin__descriptor);
    const char *along = sp_cli_value(cli, "along"), *colon = strrchr(along, ':');
    if (!colon)
        return sp_fail(error, SP_INVALID, "--along: '%s' is not TENSOR:DIM, as in softmax:2",
                       along);
    int64_t dim;
    if (!sp_parse_int(colon + 1, INT32_MIN, INT32_MAX, &dim, error))
        return sp_fail_in(error, "--along");
    pin->tensor = sp_trimmed(arena, sp_strndup(arena, along, (size_t)(colon - along)));
    pin->dim = (int32_t)dim;
    pin->range = sp_cli_node_range(cli);
    return sp_cli_int(cli, "chunk-size", 1, INT64_MAX, &pin->chunk_size, error);
}

static void write_chunks(sp_json *json, const Shardplan__V1__ChunkResponse *chunks)
{
    sp_json_begin_object(json, NULL);
    sp_json_int(json, "peak_bytes_before", chunks->peak_bytes_before);
    sp_json_int(json, "peak_bytes", chunks->peak_bytes);
    sp_json_double(json, "seconds_before", chunks->seconds_before);
    sp_json_double(json, "extra_seconds", chunks->extra_seconds);
    sp_json_regions(json, "regions", chunks->chunking, chunks->program->names);
    sp_json_bool(json, "cached", chunks->cached);
    sp_json_double(json, "analysis_seconds", chunks->analysis_seconds);
    sp_json_end_object(json);
}

static void print_chunks(sp_cli *cli, const Shardplan__V1__ChunkResponse *chunks)
{
    sp_arena *arena = sp_cli_arena(cli);
    if (!chunks->chunking || chunks->chunking->n_regions == 0) {
        sp_cli_print(cli, "Nothing to chunk: the activations peak at %s.\n",
                     sp_bytes_text(arena, chunks->peak_bytes));
        return;
    }
    sp_print_regions(cli, chunks->chunking, chunks->program->names, 0);
    sp_cli_print(cli, "\nPeak of activations: %s, from %s\n",
                 sp_bytes_text(arena, chunks->peak_bytes),
                 sp_bytes_text(arena, chunks->peak_bytes_before));
    sp_cli_print(cli, "Predicted time: %s, from %s\n",
                 sp_seconds_text(arena, chunks->seconds_before + chunks->extra_seconds),
                 sp_seconds_text(arena, chunks->seconds_before));
}

bool sp_run_chunk(sp_cli *cli, sp_error *error)
{
    Shardplan__V1__ChunkRequest request = SHARDPLAN__V1__CHUNK_REQUEST__INIT;
    request.no_cache = sp_cli_has(cli, "no-cache");
    if (!check_usage(cli, error) || !sp_cli_bytes(cli, "memory", &request.memory_bytes, error) ||
        !read_pin(cli, &request, error) || !sp_cli_cluster(cli, &request.cluster, error) ||
        !sp_cli_graph(cli, &request.graph, &request.graph_options, error))
        return false;
    const Shardplan__V1__ChunkResponse *chunks =
        sp_cli_call(cli, "/shardplan.v1.Analysis/Chunk", &request,
                    &shardplan__v1__chunk_response__descriptor, error);
    if (!chunks)
        return false;
    if (!chunks->program || !chunks->program->names)
        return sp_fail(error, SP_INTERNAL, "the daemon's answer lacks its names");
    if (sp_cli_json(cli))
        write_chunks(sp_cli_json(cli), chunks);
    else
        print_chunks(cli, chunks);
    return true;
}
