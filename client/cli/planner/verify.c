/* shardplan verify */
#include "base/text.h"
#include "client/cli/meta/graph_argument.h"
#include "client/cli/planner/plan_file.h"
#include "client/cli/planner/runners.h"

static void print_verdict(sp_cli *cli, const Shardplan__V1__Plan *plan,
                          const Shardplan__V1__VerifyResponse *checked)
{
    sp_cli_print(cli, "The plan is valid for this graph: %u nodes, %u redistributions.\n",
                 checked->nodes, checked->redistributions);
    if (plan->chunking && !plan->program)
        sp_cli_print(cli,
                     "Its loops are of format 1, and were not checked; plan again for that.\n");
    if (checked->simulated_peak_bytes - checked->simulated_peak_bytes / 20 > plan->peak_bytes)
        sp_cli_print(
            cli, "It is from another version. This one finds a peak of %s, not %s; plan again.\n",
            sp_bytes_text(sp_cli_arena(cli), checked->simulated_peak_bytes),
            sp_bytes_text(sp_cli_arena(cli), plan->peak_bytes));
}

bool sp_run_verify(sp_cli *cli, sp_error *error)
{
    Shardplan__V1__VerifyRequest request = SHARDPLAN__V1__VERIFY_REQUEST__INIT;
    const char *path = sp_cli_argument(cli, 1);
    sp_plan_file file;
    if (!sp_plan_file_read(cli, path, &file, error))
        return false;
    request.plan = file.response.plan;
    const sp_graph_use use = {request.plan->options->inference,
                              request.plan->options->global_batch};
    if (!sp_cli_graph_for(cli, use, &request.graph, &request.graph_options, error))
        return false;
    const Shardplan__V1__VerifyResponse *checked =
        sp_cli_call(cli, "/shardplan.v1.Planner/VerifyPlan", &request,
                    &shardplan__v1__verify_response__descriptor, error);
    if (!checked || !sp_plan_file_agrees(sp_cli_arena(cli), &file, error))
        return sp_fail_in(error, "%s", path);
    if (sp_cli_json(cli))
        sp_json_message(sp_cli_json(cli), NULL, checked, SP_WRITE_DEFAULTS);
    else
        print_verdict(cli, request.plan, checked);
    return true;
}
