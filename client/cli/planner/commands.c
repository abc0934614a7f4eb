#include "client/cli/meta/graph_argument.h"
#include "client/cli/planner/runners.h"
#include "client/cli/router/cluster.h"

static const sp_option plan_options[] = {
    {"mesh", "MESH", "the devices, as in 8x8; the last axis has the fastest links"},
    {"devices", "N", "in place of --mesh: search the meshes of N devices"},
    {"memory", "SIZE", "what a device may use, as in 40GiB (default: what a job can use)"},
    {"inference", NULL, "forward only, without gradients"},
    {"pin", "GLOB=LAYOUT", "fix layouts (S0R, or 'Shard(0),Replicate()') or a node's strategy",
     .repeated = true},
    {"recompute", "WHEN", "run ops again in backward: auto, never, selective or always"},
    {"gather-again", "WHEN", "free gathered parameters until backward: auto, never or always"},
    {"no-chunks", NULL, "never run regions in slices to save memory"},
    {"compiled", NULL, "price kernels as torch.compile fuses them"},
    {"microbatches", "N", "accumulate gradients over N runs of the graph"},
    {"global-batch", "N", "in place of --microbatches: choose microbatches for N rows a step"},
    {"hold-parameters", "WHEN", "gather and reduce once a step: auto, never or always"},
    {"attention", "HOW", "over a split sequence: auto, heads, gather or ring"},
    {"experts", "HOW", "send tokens to their experts' ranks: auto, routed or never"},
    {"expert-imbalance", "X", "the rows of the busiest rank's experts, over the mean"},
    {"offload", "WHAT", "to the host: never (default), auto, activations or optimizer"},
    {"host-memory", "SIZE", "what a rank may offload, as in 200GiB"},
    {"pipeline", "DEPTH", "pipeline ranks, along mesh axis 0: never (default), auto or N"},
    {"schedule", "NAME", "the pipeline's schedule: auto, 1f1b, interleaved or zbv"},
    {"stage-chunks", "N", "stages on each pipeline rank"},
    {"cut", "MODULE", "start a stage at this module", .repeated = true},
    {"parameter-dtype", "DTYPE", "store parameters in this dtype"},
    {"compute-dtype", "DTYPE", "run as under autocast to this dtype"},
    {"reduce-dtype", "DTYPE", "reduce gradients in this dtype"},
    {"optimizer", "NAME", "adamw (default), adam, momentum, rmsprop or sgd"},
    {"optimizer-dtype", "DTYPE", "the dtype of its state (default: the parameter's)"},
    {"baseline", "NAME", "only plans of one family: ddp, fsdp, hsdp or tp"},
    {"random-seed", "N", "a random valid plan, for testing runtimes"},
    {"time-limit", "SECONDS", "answer by then with the best plan so far"},
    {"no-cache", NULL, "neither read nor write the cache"},
    {"output", "FILE", "save the plan", 'o'},
    {"html", "FILE", "write the plan as a web page"},
    {"trace", "FILE", "write the simulated step, for Perfetto"},
    {0},
};

static const sp_option strategies_options[] = {
    {"node", "NAME", "the node, by its name in the graph", .required = true},
    {"mesh", "MESH", "the devices, as in 2x2", .required = true},
    {"inference", NULL, "forward only, without gradients"},
    {0},
};

static const sp_option explain_options[] = {
    {"node", "NAME", "a node or a module's path (default: the plan, and its costliest nodes)"},
    {0},
};

const sp_command sp_planner_commands[] = {
    {"plan",
     "GRAPH",
     "Find how to shard a graph over a mesh",
     sp_run_plan,
     plan_options,
     {sp_cluster_options, sp_graph_cli_options}},
    {"strategies",
     "GRAPH",
     "List the ways to run one node",
     sp_run_strategies,
     strategies_options,
     {sp_cluster_options, sp_graph_cli_options}},
    {"explain", "PLAN [NAME]", "Say why a node or a module got its strategies", sp_run_explain,
     explain_options},
    {"diff", "PLAN PLAN", "Compare two plan files", sp_run_diff},
    {"verify",
     "GRAPH PLAN",
     "Check a plan file against a graph",
     sp_run_verify,
     NULL,
     {sp_graph_cli_options}},
    {0},
};
