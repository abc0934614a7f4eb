/* shardplan strategies */
#include "base/text.h"
#include "client/cli/meta/graph_argument.h"
#include "client/cli/planner/runners.h"
#include "client/cli/router/cluster.h"
#include "client/cli/router/steps.h"
#include "client/cli/table.h"
#include "shardplan/v1/planner.pb-c.h"

static void write_strategy(sp_json *json, const Shardplan__V1__ListedStrategy *listed)
{
    const Shardplan__V1__Strategy *strategy = listed->strategy;
    sp_json_begin_object(json, NULL);
    sp_json_string(json, "name", strategy->name);
    sp_json_strings(json, "inputs", strategy->inputs, strategy->n_inputs);
    sp_json_strings(json, "outputs", strategy->outputs, strategy->n_outputs);
    sp_json_bool(json, "sync", strategy->sync);
    sp_json_strings(json, "input_gradients", listed->input_gradients, listed->n_input_gradients);
    sp_json_strings(json, "output_gradients", listed->output_gradients, listed->n_output_gradients);
    sp_json_strings(json, "computed_outputs", listed->computed_outputs, listed->n_computed_outputs);
    sp_json_double(json, "forward_seconds", strategy->forward_seconds);
    sp_json_double(json, "backward_seconds", strategy->backward_seconds);
    sp_json_int(json, "output_bytes", strategy->output_bytes);
    sp_json_int(json, "saved_bytes", strategy->saved_bytes);
    sp_json_steps(sp_json_arena(json), json, "exchanges", strategy->exchanges,
                  strategy->n_exchanges);
    sp_json_steps(sp_json_arena(json), json, "backward_exchanges", strategy->backward_exchanges,
                  strategy->n_backward_exchanges);
    sp_json_end_object(json);
}

static void print_strategies(sp_cli *cli, const Shardplan__V1__StrategiesResponse *response)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_table *table =
        sp_table_create(cli, "output = operands|>forward|>backward|>output|>saved|inside the op");
    for (size_t s = 0; s < response->n_strategies; s++) {
        const Shardplan__V1__Strategy *strategy = response->strategies[s]->strategy;
        sp_table_cell(table, "%s", strategy->name);
        sp_table_cell(table, "%s", sp_seconds_text(arena, strategy->forward_seconds));
        sp_table_cell(table, "%s", sp_seconds_text(arena, strategy->backward_seconds));
        sp_table_cell(table, "%s", sp_bytes_text(arena, strategy->output_bytes));
        sp_table_cell(table, "%s", sp_bytes_text(arena, strategy->saved_bytes));
        sp_table_cell(table, "%s",
                      strategy->n_exchanges + strategy->n_backward_exchanges
                          ? sp_format(arena, "all-reduces: %zu forward, %zu backward",
                                      strategy->n_exchanges, strategy->n_backward_exchanges)
                          : "");
    }
    sp_table_print(table, 0);
}

bool sp_run_strategies(sp_cli *cli, sp_error *error)
{
    Shardplan__V1__StrategiesRequest request = SHARDPLAN__V1__STRATEGIES_REQUEST__INIT;
    request.node = sp_trimmed(sp_cli_arena(cli), sp_cli_value(cli, "node"));
    request.inference = sp_cli_has(cli, "inference");
    if (!sp_cli_mesh(cli, "mesh", &request.mesh, &request.n_mesh, error) ||
        !sp_cli_cluster(cli, &request.cluster, error) ||
        !sp_cli_graph(cli, &request.graph, &request.graph_options, error))
        return false;
    const Shardplan__V1__StrategiesResponse *response =
        sp_cli_call(cli, "/shardplan.v1.Planner/ListStrategies", &request,
                    &shardplan__v1__strategies_response__descriptor, error);
    if (!response)
        return false;
    sp_json *json = sp_cli_json(cli);
    if (!json) {
        print_strategies(cli, response);
        return true;
    }
    sp_json_begin_array(json, NULL);
    for (size_t s = 0; s < response->n_strategies; s++)
        write_strategy(json, response->strategies[s]);
    sp_json_end_array(json);
    return true;
}
