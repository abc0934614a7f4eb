#include "client/cli/meta/hf_model.h"

#include "client/cli/python.h"

#include <inttypes.h>
#include <string.h>

const char *sp_hf_model_name(const sp_cli *cli)
{
    const char *argument = sp_cli_argument(cli, 0);
    return argument && strncasecmp(argument, "hf:", 3) == 0 ? argument + 3 : NULL;
}

Shardplan__V1__Graph *sp_hf_model_load(sp_cli *cli, sp_graph_use use, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    int64_t batch = use.global_batch, length = 0;
    if (!sp_cli_int(cli, "batch", 1, INT32_MAX, &batch, error) ||
        !sp_cli_int(cli, "length", 1, INT32_MAX, &length, error))
        return NULL;
    char *name = sp_trimmed(arena, sp_hf_model_name(cli));
    if (!*name || !batch || !length) {
        sp_cli_misused(cli, error, "write hf:NAME or hf:FOLDER with --batch ROWS --length TOKENS");
        return NULL;
    }
    sp_python_call call = {"huggingface.graphs", "hf:"};
    *SP_PUSH(arena, &call.arguments) = name;
    *SP_PUSH(arena, &call.arguments) = sp_format(arena, "%" PRId64, batch);
    *SP_PUSH(arena, &call.arguments) = sp_format(arena, "%" PRId64, length);
    if (use.inference)
        *SP_PUSH(arena, &call.arguments) = "inference";
    if (use.global_batch)
        *SP_PUSH(arena, &call.arguments) = "any-batch";
    if (sp_cli_has(cli, "no-cache"))
        *SP_PUSH(arena, &call.arguments) = "no-cache";
    sp_bytes packed;
    Shardplan__V1__Graph *graph =
        sp_python_read(arena, &call, &packed, error)
            ? sp_message_unpack(arena, &shardplan__v1__graph__descriptor, packed, error)
            : NULL;
    if (!graph)
        sp_error_prefix(error, "%s", sp_cli_argument(cli, 0));
    return graph;
}
