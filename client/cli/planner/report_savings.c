#include "client/cli/planner/report_savings.h"

#include "base/checked.h"
#include "base/text.h"

#include <string.h>

static const struct {
    const char *name, *extent;
} LEVELS[] = {{"cheap", ": only their ops without flops"},
              {"products", ": all but their attention"},
              {"full", ""}};

const char *sp_recomputation_level(const sp_plan_message *plan, size_t i)
{
    return plan->n_recomputation_levels ? plan->recomputation_levels[i] : "full";
}

static size_t blocks_at(const sp_plan_message *plan, const char *level)
{
    size_t count = 0;
    for (size_t i = 0; i < plan->n_recomputed_blocks; i++)
        count += strcmp(sp_recomputation_level(plan, i), level) == 0;
    return count;
}

void sp_print_savings(sp_cli *cli, const sp_plan_message *plan)
{
    long long blocks = 0;
    for (size_t n = 0; n < plan->n_nodes; n++)
        blocks = sp_max(blocks, plan->nodes[n]->block + 1LL);
    for (int l = 0; l < SP_COUNT_OF(LEVELS); l++)
        if (blocks_at(plan, LEVELS[l].name))
            sp_cli_print(cli, "  %zu of %lld blocks are recomputed in backward%s\n",
                         blocks_at(plan, LEVELS[l].name), blocks, LEVELS[l].extent);
    if (plan->n_offloaded_blocks)
        sp_cli_print(cli, "  %zu of %lld blocks offload their saved activations\n",
                     plan->n_offloaded_blocks, blocks);
    if (plan->offloads_optimizer)
        sp_cli_print(cli, "  The optimizer's state is offloaded\n");
    if (plan->host_bytes)
        sp_cli_print(cli, "  Each rank keeps %s in its host's memory\n",
                     sp_bytes_text(sp_cli_arena(cli), plan->host_bytes));
}

static void write_blocks(sp_json *json, const char *key, const uint32_t *blocks, size_t count)
{
    sp_json_begin_array(json, key);
    for (size_t i = 0; i < count; i++)
        sp_json_int(json, NULL, blocks[i]);
    sp_json_end_array(json);
}

void sp_json_savings(sp_json *json, const sp_plan_message *plan)
{
    write_blocks(json, "recomputed_blocks", plan->recomputed_blocks, plan->n_recomputed_blocks);
    sp_json_begin_object(json, "recomputation");
    for (int l = 0; l < SP_COUNT_OF(LEVELS); l++) {
        if (!blocks_at(plan, LEVELS[l].name))
            continue;
        sp_json_begin_array(json, LEVELS[l].name);
        for (size_t i = 0; i < plan->n_recomputed_blocks; i++)
            if (strcmp(sp_recomputation_level(plan, i), LEVELS[l].name) == 0)
                sp_json_int(json, NULL, plan->recomputed_blocks[i]);
        sp_json_end_array(json);
    }
    sp_json_end_object(json);
    sp_json_begin_object(json, "offload");
    if (plan->n_offloaded_blocks)
        write_blocks(json, "activations", plan->offloaded_blocks, plan->n_offloaded_blocks);
    if (plan->offloads_optimizer)
        sp_json_bool(json, "optimizer", true);
    sp_json_end_object(json);
    sp_json_int(json, "host_bytes", plan->host_bytes);
}
