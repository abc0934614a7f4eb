#include "daemon/server/codec/options.h"

#include "base/checked.h"
#include "base/parse.h"
#include "base/suggest.h"
#include "base/text.h"
#include "daemon/planner/shard/shard.h"
#include "daemon/server/codec/cluster_codec.h"
#include "daemon/server/codec/graph_decode.h"
#include "proto/message.h"
#include "proto/plan_check.h"

enum { MOST_MICROBATCHES = 1 << 16, MOST_PINS = 100000, MOST_STAGES = 4096 };

static const char *const POLICIES[] = {[SP_AUTO] = "auto", "never", "always"};
enum { SELECTIVELY = SP_ALWAYS + 1, WHOLE_BLOCKS };
static const char *const RECOMPUTATIONS[] = {
    [SP_AUTO] = "auto", "never", "always", [SELECTIVELY] = "selective", [WHOLE_BLOCKS] = "blocks"};
static const char *const ATTENTIONS[] = {[SP_ATTENTION_AUTO] = "auto", "heads", "gather", "ring"};
static const char *const ROUTINGS[] = {[SP_AUTO] = "auto", "never", "routed"};
static const char *const OFFLOADS[] = {
    [SP_OFFLOAD_NEVER] = "never", "auto", "activations", "optimizer"};
static const char *const SCHEDULES[] = {[SP_SCHEDULE_AUTO] = "auto", "1f1b", "interleaved", "zbv"};
static const char *const OPTIMIZERS[] = {"adamw", "adam", "momentum", "rmsprop", "sgd"};
static const int OPTIMIZER_STATES[] = {2, 2, 1, 1, 0};
static const int UPDATE_TEMPORARIES[] = {2, 2, 0, 1, 0};

/* Respells `*text` as the name that it means; empty text means the first. -1 if it means none. */
static int choose(sp_arena *arena, const char *field, char **text, const char *const *names,
                  int count, sp_error *error)
{
    const char *typed = sp_trimmed(arena, *text);
    sp_text known = {arena};
    for (int i = 0; i < count; i++) {
        if (!*typed || sp_same_name(typed, names[i])) {
            *text = (char *)names[i];
            return i;
        }
        sp_text_printf(&known, "%s%s", known.length ? ", " : "", names[i]);
    }
    sp_error_set(error, SP_INVALID, "%s: '%s' is not one of %s", field, typed,
                 sp_text_string(&known));
    return -1;
}

static bool decode_dtype(sp_arena *arena, const char *field, char **text, sp_dtype *dtype,
                         sp_error *error)
{
    const char *typed = sp_trimmed(arena, *text);
    *dtype = *typed ? sp_dtype_parse(typed) : SP_NO_DTYPE;
    if (*typed && (!*dtype || sp_dtype_class_of(*dtype) != SP_FLOATING))
        return sp_fail(error, SP_INVALID,
                       "%s: '%s' is not a floating dtype such as float32 or bfloat16", field,
                       typed);
    *text = (char *)(*dtype ? sp_dtype_name(*dtype) : "");
    return true;
}

static bool decode_choices(sp_arena *arena, Shardplan__V1__PlanOptions *options,
                           sp_plan_settings *settings, sp_error *error)
{
    const char *families[SP_FAMILY_END];
    for (sp_family family = SP_ANY_PLAN; family < SP_FAMILY_END; family++)
        families[family] = sp_family_name(family);
    const int recompute = choose(arena, "recompute", &options->recompute, RECOMPUTATIONS,
                                 SP_COUNT_OF(RECOMPUTATIONS), error);
    const int gather_again = choose(arena, "gather_again", &options->gather_again, POLICIES,
                                    SP_COUNT_OF(POLICIES), error);
    const int optimizer =
        choose(arena, "optimizer", &options->optimizer, OPTIMIZERS, SP_COUNT_OF(OPTIMIZERS), error);
    const int family =
        choose(arena, "baseline", &options->baseline, families, SP_FAMILY_END, error);
    if (recompute < 0 || gather_again < 0 || optimizer < 0 || family < 0)
        return false;
    settings->recomputes_selectively = recompute == SELECTIVELY;
    settings->recomputes_whole_blocks = recompute == WHOLE_BLOCKS;
    settings->recompute = recompute > SP_ALWAYS ? SP_AUTO : (sp_policy)recompute;
    settings->gather_again = (sp_policy)gather_again;
    settings->optimizer_states = OPTIMIZER_STATES[optimizer];
    settings->update_temporaries = UPDATE_TEMPORARIES[optimizer];
    settings->family = (sp_family)family;
    return true;
}

static bool decode_numbers(Shardplan__V1__PlanOptions *options, sp_plan_settings *settings,
                           sp_error *error)
{
    if (options->memory_bytes < 0)
        return sp_fail(error, SP_INVALID, "memory_bytes is negative; 0 means the device's memory");
    if (options->free_bytes < 0)
        return sp_fail(error, SP_INVALID, "free_bytes is negative; 0 means that it is not known");
    if (options->microbatches > MOST_MICROBATCHES)
        return sp_fail(error, SP_INVALID, "microbatches: at most %d", MOST_MICROBATCHES);
    if (options->n_pins > MOST_PINS)
        return sp_fail(error, SP_TOO_LARGE, "pins: at most %d; use globs", MOST_PINS);
    const sp_found_memory found = {options->free_bytes, options->expandable_segments};
    settings->memory_bytes =
        options->memory_bytes ? options->memory_bytes : sp_usable_memory(&settings->cluster, found);
    /* They have become the limit. */
    options->free_bytes = 0;
    options->expandable_segments = false;
    if (options->microbatches)
        settings->microbatches = (int)options->microbatches;
    options->memory_bytes = settings->memory_bytes;
    /* Under a global batch, 0 leaves their number to the search. */
    if (!options->global_batch)
        options->microbatches = (uint32_t)settings->microbatches;
    settings->inference = options->inference;
    settings->never_chunk = options->no_chunks;
    settings->cluster.runs_compiled = options->compiled;
    settings->random_seed = options->random_seed;
    return true;
}

static bool decode_depth(sp_arena *arena, char **text, int *depth, sp_error *error)
{
    const char *typed = sp_trimmed(arena, *text);
    const bool is_any = sp_same_name(typed, "auto");
    int64_t ranks = SP_NO_PIPELINE;
    if (*typed && !is_any && !sp_same_name(typed, "never") &&
        !sp_parse_int(typed, 1, MOST_STAGES, &ranks, error))
        return sp_fail(error, SP_INVALID,
                       "pipeline: '%s' is not never, auto or a number of ranks from 1 to %d", typed,
                       MOST_STAGES);
    *depth = is_any ? SP_ANY_DEPTH : (int)ranks;
    *text = (char *)(is_any ? "auto" : ranks ? sp_format(arena, "%d", *depth) : "never");
    return true;
}

static bool decode_pipeline(sp_arena *arena, Shardplan__V1__PlanOptions *options,
                            sp_pipeline_settings *pipeline, sp_error *error)
{
    const int schedule =
        choose(arena, "schedule", &options->schedule, SCHEDULES, SP_COUNT_OF(SCHEDULES), error);
    if (schedule < 0 || !decode_depth(arena, &options->pipeline, &pipeline->depth, error))
        return false;
    if (options->stage_chunks > MOST_STAGES || options->n_cut > MOST_STAGES)
        return sp_fail(error, SP_INVALID, "stage_chunks and cut: at most %d", MOST_STAGES);
    if (!pipeline->depth && (schedule || options->stage_chunks || options->n_cut))
        return sp_fail(
            error, SP_INVALID,
            "schedule, stage_chunks and cut need a pipeline: set it to auto or a number");
    char **cuts = SP_NEW(arena, char *, options->n_cut);
    for (size_t c = 0; c < options->n_cut; c++)
        cuts[c] = (char *)sp_trimmed(arena, options->cut[c]);
    options->cut = cuts;
    pipeline->schedule = (sp_pipeline_schedule)schedule;
    pipeline->stage_chunks = (int)options->stage_chunks;
    pipeline->cuts = (const char *const *)cuts;
    pipeline->cut_count = (int)options->n_cut;
    return true;
}

static bool savings_agree(const sp_plan_settings *settings, sp_error *error)
{
    const bool holds = settings->hold_parameters == SP_ALWAYS;
    if (holds && (settings->gather_again == SP_ALWAYS || settings->inference))
        return sp_fail(error, SP_INVALID,
                       "hold_parameters: always keeps parameters for a training step, so it goes "
                       "with neither gather_again: always nor inference");
    if (holds && settings->cluster.runs_compiled)
        return sp_fail(error, SP_INVALID,
                       "hold_parameters: a compiled call holds nothing for the next; leave out "
                       "always or compiled");
    return settings->offload != SP_OFFLOAD_ACTIVATIONS || !settings->cluster.runs_compiled ||
           sp_fail(error, SP_INVALID,
                   "offload: a call that offloads activations runs eagerly, so it cannot be priced "
                   "as compiled");
}

static bool decode_version_2(sp_arena *arena, Shardplan__V1__PlanOptions *options,
                             sp_plan_settings *settings, sp_error *error)
{
    const int hold = choose(arena, "hold_parameters", &options->hold_parameters, POLICIES,
                            SP_COUNT_OF(POLICIES), error);
    const int attention =
        choose(arena, "attention", &options->attention, ATTENTIONS, SP_COUNT_OF(ATTENTIONS), error);
    const int experts =
        choose(arena, "experts", &options->experts, ROUTINGS, SP_COUNT_OF(ROUTINGS), error);
    const int offload =
        choose(arena, "offload", &options->offload, OFFLOADS, SP_COUNT_OF(OFFLOADS), error);
    if (hold < 0 || attention < 0 || experts < 0 || offload < 0)
        return false;
    if (options->expert_imbalance != 0 &&
        !(options->expert_imbalance >= 1 && options->expert_imbalance <= 1e6))
        return sp_fail(error, SP_INVALID,
                       "expert_imbalance is the busiest rank's rows over the mean: from 1 to 1e6");
    if (experts == SP_ALWAYS && options->compiled)
        return sp_fail(error, SP_INVALID,
                       "experts: routed ones run eagerly, so they cannot be priced as compiled");
    if (options->host_memory_bytes < 0)
        return sp_fail(error, SP_INVALID, "host_memory_bytes is negative; 0 means the cluster's");
    if (options->global_batch < 0)
        return sp_fail(error, SP_INVALID, "global_batch is negative; 0 means the graph's batch");
    settings->hold_parameters = (sp_policy)hold;
    settings->attention = (sp_attention_way)attention;
    settings->route_experts = (sp_policy)experts;
    settings->expert_imbalance = options->expert_imbalance;
    settings->offload = (sp_offload)offload;
    settings->host_memory_bytes = options->host_memory_bytes;
    settings->global_batch = options->global_batch;
    return savings_agree(settings, error) &&
           decode_pipeline(arena, options, &settings->pipeline, error);
}

static bool refuse_version_2(const Shardplan__V1__PlanOptions *options,
                             const sp_plan_settings *settings, sp_error *error)
{
    const char *field = settings->recomputes_selectively ? "recompute: selective"
                        : *options->hold_parameters      ? "hold_parameters"
                        : *options->attention            ? "attention"
                        : *options->experts              ? "experts"
                        : options->expert_imbalance != 0 ? "expert_imbalance"
                        : *options->offload              ? "offload"
                        : options->host_memory_bytes     ? "host_memory_bytes"
                        : *options->pipeline             ? "pipeline"
                        : *options->schedule             ? "schedule"
                        : options->stage_chunks          ? "stage_chunks"
                        : options->n_cut                 ? "cut"
                        : options->global_batch          ? "global_batch"
                                                         : NULL;
    return !field || sp_fail(error, SP_INVALID,
                             "%s needs a caller that can run it: set graph_version to 2 and "
                             "max_format_version to 3",
                             field);
}

static void move_pins(sp_arena *arena, Shardplan__V1__PlanOptions *options,
                      sp_plan_settings *settings)
{
    sp_pin *pins = SP_NEW(arena, sp_pin, options->n_pins);
    for (size_t p = 0; p < options->n_pins; p++)
        pins[p] = (sp_pin){sp_trimmed(arena, options->pins[p]->glob),
                           sp_trimmed(arena, options->pins[p]->layout)};
    settings->pins = pins;
    settings->pin_count = (int)options->n_pins;
    options->n_pins = 0;
}

bool sp_options_decode(sp_arena *arena, const Shardplan__V1__PlanOptions *options,
                       const Shardplan__V1__GraphOptions *graph_options,
                       const Shardplan__V1__Cluster *cluster, sp_decoded_options *decoded,
                       sp_error *error)
{
    sp_cluster hardware;
    if (!sp_cluster_decode(cluster, &hardware, error))
        return false;
    Shardplan__V1__PlanOptions *normal =
        options ? sp_copy(arena, options, 1, sizeof *options)
                : sp_message_new(arena, &shardplan__v1__plan_options__descriptor);
    normal->base.n_unknown_fields = 0;
    sp_plan_settings settings = sp_default_settings(&hardware);
    sp_graph_options graph = sp_graph_options_decode(arena, graph_options);
    if (!decode_numbers(normal, &settings, error) ||
        !decode_choices(arena, normal, &settings, error) ||
        !decode_dtype(arena, "parameter_dtype", &normal->parameter_dtype, &graph.parameter_dtype,
                      error) ||
        !decode_dtype(arena, "compute_dtype", &normal->compute_dtype, &graph.compute_dtype,
                      error) ||
        !decode_dtype(arena, "reduce_dtype", &normal->reduce_dtype, &settings.reduce_dtype,
                      error) ||
        !decode_dtype(arena, "optimizer_dtype", &normal->optimizer_dtype, &settings.optimizer_dtype,
                      error))
        return false;
    normal->graph_version = (uint32_t)sp_min(normal->graph_version, SP_NEWEST_GRAPH_VERSION);
    graph.version = settings.graph_version = (int)normal->graph_version;
    if (!(graph.version < 2 ? refuse_version_2(normal, &settings, error)
                            : decode_version_2(arena, normal, &settings, error)))
        return false;
    move_pins(arena, normal, &settings);
    graph.inference = settings.inference;
    /* Earlier runtimes call attention in other ways, which the rules for any device describe. */
    graph.simplifies_attention = normal->graph_version > 0;
    if (graph.simplifies_attention)
        graph.device = hardware.is_gpu ? SP_GPU : SP_CPU;
    graph.splits_keys =
        settings.attention == SP_ATTENTION_HEADS || settings.attention == SP_ATTENTION_RING;
    graph.fuses_experts = normal->graph_version > 0 && graph.compute_dtype == SP_BFLOAT16;
    graph.expert_imbalance = settings.expert_imbalance;
    graph.needs_experts = settings.route_experts == SP_ALWAYS;
    *decoded = (sp_decoded_options){settings, graph, normal};
    return true;
}

/* Such a block is neither recomputed nor offloaded. NULL if there is none. */
static const char *block_that_runs_once(sp_arena *arena, const sp_graph *graph)
{
    for (const sp_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        if (node->block >= 0 && node->rule->runs_once)
            return sp_format(arena, "%s runs eagerly and may have side effects",
                             sp_node_label(arena, node));
    return NULL;
}

void sp_warn_of_idle_options(sp_arena *arena, const sp_graph *graph,
                             const sp_plan_settings *settings, Shardplan__V1__PlanNames *names)
{
    const bool trains = !settings->inference;
    const char *once = trains ? block_that_runs_once(arena, graph) : NULL;
    const struct {
        bool applies;
        const char *option, *reason;
    } cases[] = {
        {!trains && settings->offload, "offload", "inference has no backward and no optimizer"},
        {!trains && settings->recomputes_selectively, "recompute: selective",
         "inference has no backward"},
        {trains && settings->recomputes_selectively && !graph->block_count, "recompute: selective",
         "the model has no repeated blocks"},
        {trains && settings->offload == SP_OFFLOAD_ACTIVATIONS && graph->block_count < 2,
         "offload: activations", "the model has no repeated blocks"},
        {once && (settings->recomputes_selectively || settings->recompute == SP_ALWAYS),
         "in some blocks, recompute", once},
        {once && settings->offload == SP_OFFLOAD_ACTIVATIONS, "in some blocks, offload", once},
        {trains && settings->offload == SP_OFFLOAD_OPTIMIZER && !settings->optimizer_states,
         "offload: optimizer", "sgd has no state"},
        {!settings->offload && settings->host_memory_bytes, "host_memory", "offload is never"},
    };
    char **warnings = SP_NEW(arena, char *, names->n_warnings + SP_COUNT_OF(cases));
    for (size_t w = 0; w < names->n_warnings; w++)
        warnings[w] = names->warnings[w];
    names->warnings = warnings;
    for (int c = 0; c < SP_COUNT_OF(cases); c++)
        if (cases[c].applies)
            warnings[names->n_warnings++] = (char *)sp_format(arena, "%s has no effect, since %s",
                                                              cases[c].option, cases[c].reason);
}
