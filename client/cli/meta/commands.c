/* shardplan meta */
#include "base/checked.h"
#include "client/cli/meta/calls.h"
#include "client/cli/meta/graph_argument.h"
#include "client/cli/meta/show.h"

#include <string.h>

static bool read_layouts(sp_cli *cli, Shardplan__V1__GraphMetaRequest *request, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    Shardplan__V1__Distribution on_mesh = SHARDPLAN__V1__DISTRIBUTION__INIT;
    char **layouts = sp_cli_values(cli, "layout", &request->n_given);
    if (sp_cli_has(cli, "mesh") != (request->n_given > 0))
        return sp_cli_misused(cli, error, "--mesh and --layout go together");
    if (!sp_cli_mesh(cli, "mesh", &on_mesh.mesh, &on_mesh.n_mesh, error))
        return false;
    request->given =
        sp_messages_new(arena, &shardplan__v1__described_tensor__descriptor, request->n_given);
    for (size_t i = 0; i < request->n_given; i++) {
        const char *equals = strrchr(layouts[i], '=');
        if (!equals)
            return sp_cli_misused(cli, error, "--layout takes GLOB=LAYOUT, not '%s'", layouts[i]);
        on_mesh.layout = sp_trimmed(arena, equals + 1);
        request->given[i]->name =
            sp_trimmed(arena, sp_strndup(arena, layouts[i], (size_t)(equals - layouts[i])));
        request->given[i]->distribution = sp_copy(arena, &on_mesh, 1, sizeof on_mesh);
    }
    return true;
}

static bool answer_graph(sp_cli *cli, sp_error *error)
{
    Shardplan__V1__GraphMetaRequest request = SHARDPLAN__V1__GRAPH_META_REQUEST__INIT;
    if (!read_layouts(cli, &request, error) ||
        !sp_cli_graph(cli, &request.graph, &request.graph_options, error))
        return false;
    if (sp_cli_has(cli, "layer"))
        request.layer = sp_trimmed(sp_cli_arena(cli), sp_cli_value(cli, "layer"));
    request.gradients = sp_cli_values(cli, "gradient", &request.n_gradients);
    request.inference = sp_cli_has(cli, "inference");
    request.no_cache = sp_cli_has(cli, "no-cache");
    const Shardplan__V1__GraphMeta *answer =
        sp_cli_call(cli, "/shardplan.v1.Meta/InferGraph", &request,
                    &shardplan__v1__graph_meta__descriptor, error);
    if (answer && sp_cli_json(cli))
        sp_json_graph_meta(sp_cli_json(cli), answer);
    else if (answer)
        sp_print_graph_meta(cli, answer);
    return answer;
}

static bool run_meta(sp_cli *cli, sp_error *error)
{
    static const char *const for_graphs[] = {"bind", "dynamic", "layer",
                                             "mesh", "layout",  "gradient"};
    const char *calls = sp_cli_value(cli, "calls");
    if (!calls == !sp_cli_argument(cli, 0))
        return sp_cli_misused(cli, error, "give either a GRAPH or --calls FILE");
    if (!calls)
        return answer_graph(cli, error);
    for (int i = 0; i < SP_COUNT_OF(for_graphs); i++)
        if (sp_cli_has(cli, for_graphs[i]))
            return sp_cli_misused(cli, error, "--%s is for a GRAPH, not for --calls",
                                  for_graphs[i]);
    return sp_cli_answer_calls(cli, calls, error);
}

static const sp_option meta_options[] = {
    {"calls", "FILE", "answer the op calls in a file of JSON Lines, a line for each"},
    {"layer", "MODULE", "only this module, as in layers.0.mlp"},
    {"mesh", "MESH", "the devices that --layout is about, as in 2x4"},
    {"layout", "GLOB=LAYOUT", "distribute inputs or parameters", .repeated = true},
    {"gradient", "GLOB", "also show the gradients of inputs or parameters", .repeated = true},
    {"inference", NULL, "as under torch.no_grad"},
    {"no-cache", NULL, "neither read nor write the cache"},
    {0},
};

const sp_command sp_meta_commands[] = {
    {"meta",
     "[GRAPH]",
     "Infer shapes, dtypes, gradients and layouts without running anything",
     run_meta,
     meta_options,
     {sp_graph_cli_options}},
    {0},
};
