#include "daemon/planner/shard/strategy/split_attention.h"
#include "daemon/server/codec/cluster_codec.h"
#include "daemon/server/codec/graph_decode.h"
#include "daemon/server/codec/plan_codec.h"
#include "proto/message.h"

/* A layout that is not there is "*". */
static char **spell_layouts(sp_arena *arena, const sp_graph *graph, const int *values, int count,
                            const sp_layout *const *layouts, size_t *spelt_count)
{
    char **spelt = SP_NEW(arena, char *, count);
    for (int i = 0; i < count; i++) {
        const int rank = graph->values[values[i]].meta->shape.rank;
        spelt[i] = (char *)(layouts[i] ? sp_layout_text(arena, layouts[i], rank) : "*");
    }
    *spelt_count = (size_t)count;
    return spelt;
}

static Shardplan__V1__Step **encode_exchanges(sp_arena *arena, const sp_step *steps, int count,
                                              size_t *encoded_count)
{
    Shardplan__V1__Step **messages = SP_NEW(arena, Shardplan__V1__Step *, count);
    for (int s = 0; s < count; s++)
        messages[s] = *sp_steps_encode(arena, &(sp_route){1, {steps[s]}}, 0);
    *encoded_count = (size_t)count;
    return messages;
}

static Shardplan__V1__SplitFactor *encode_split(sp_arena *arena, sp_symbols *symbols,
                                                const sp_split *split)
{
    Shardplan__V1__SplitFactor *message =
        sp_message_new(arena, &shardplan__v1__split_factor__descriptor);
    message->size = sp_size_encode(arena, symbols, split->size, SP_CANONICAL_NAMES);
    message->axes = SP_NEW(arena, uint32_t, split->axis_count);
    for (int i = 0; i < split->axis_count; i++)
        message->axes[message->n_axes++] = (uint32_t)split->axes[i];
    return message;
}

/* NULL if the strategy does not need it. */
static Shardplan__V1__Rewrite *encode_rewrite(sp_arena *arena, sp_symbols *symbols,
                                              const sp_rewrite *rewrite,
                                              const sp_plan_strategy *strategy)
{
    Shardplan__V1__Rewrite *message = sp_message_new(arena, &shardplan__v1__rewrite__descriptor);
    message->factors = SP_NEW(arena, Shardplan__V1__SplitFactor *, strategy->split_count);
    for (int s = 0; s < strategy->split_count; s++)
        if (rewrite->factors >> strategy->splits[s].factor & 1)
            message->factors[message->n_factors++] =
                encode_split(arena, symbols, &strategy->splits[s]);
    message->kind = (Shardplan__V1__Rewrite__Kind)rewrite->kind;
    message->argument = (char *)(rewrite->argument ? rewrite->argument : "");
    message->amount = rewrite->amount;
    message->variant = (char *)(rewrite->variant ? rewrite->variant : "");
    return message->n_factors || rewrite->kind == SP_REWRITE_RANDOM ? message : NULL;
}

Shardplan__V1__Strategy *sp_strategy_encode(sp_arena *arena, const sp_graph *graph,
                                            const sp_plan_strategy *strategy)
{
    const sp_node *node = &graph->nodes[strategy->node];
    Shardplan__V1__Strategy *message = sp_message_new(arena, &shardplan__v1__strategy__descriptor);
    message->name = (char *)strategy->name;
    message->op = (char *)node->op_name;
    message->arguments = SP_NEW(arena, Shardplan__V1__Argument *, node->argument_count);
    for (int i = 0; i < node->argument_count; i++)
        message->arguments[message->n_arguments++] =
            sp_argument_encode(arena, graph->symbols, &node->arguments[i]);
    message->inputs = spell_layouts(arena, graph, node->operands, node->operand_count,
                                    strategy->inputs, &message->n_inputs);
    message->outputs = spell_layouts(arena, graph, node->outputs, node->output_count,
                                     strategy->outputs, &message->n_outputs);
    message->rewrites = SP_NEW(arena, Shardplan__V1__Rewrite *, node->rule->rewrite_count);
    for (int i = 0; i < node->rule->rewrite_count; i++) {
        Shardplan__V1__Rewrite *rewrite =
            encode_rewrite(arena, graph->symbols, &node->rule->rewrites[i], strategy);
        if (rewrite)
            message->rewrites[message->n_rewrites++] = rewrite;
    }
    message->expert_rerun = (char *)sp_expert_rerun_name(strategy->expert_rerun);
    message->sync = strategy->sync;
    message->attention = (char *)sp_attention_way_name(strategy->attention);
    message->balanced = strategy->is_balanced;
    message->exchanges = encode_exchanges(arena, strategy->exchanges.items,
                                          strategy->exchanges.count, &message->n_exchanges);
    message->backward_exchanges =
        encode_exchanges(arena, strategy->backward_exchanges.items,
                         strategy->backward_exchanges.count, &message->n_backward_exchanges);
    message->forward_seconds = strategy->forward_seconds;
    message->backward_seconds = strategy->backward_seconds;
    message->output_bytes = strategy->output_bytes;
    message->saved_bytes = strategy->saved_bytes;
    message->grad_enabled = node->grad_enabled;
    message->fallback = !node->op;
    return message;
}

Shardplan__V1__ListedStrategy *sp_listed_strategy_encode(sp_arena *arena, const sp_graph *graph,
                                                         const sp_plan_strategy *strategy)
{
    const sp_node *node = &graph->nodes[strategy->node];
    Shardplan__V1__ListedStrategy *listed =
        sp_message_new(arena, &shardplan__v1__listed_strategy__descriptor);
    listed->strategy = sp_strategy_encode(arena, graph, strategy);
    listed->input_gradients = spell_layouts(arena, graph, node->operands, node->operand_count,
                                            strategy->input_gradients, &listed->n_input_gradients);
    listed->output_gradients =
        spell_layouts(arena, graph, node->outputs, node->output_count, strategy->output_gradients,
                      &listed->n_output_gradients);
    listed->computed_outputs =
        spell_layouts(arena, graph, node->outputs, node->output_count, strategy->computed_outputs,
                      &listed->n_computed_outputs);
    return listed;
}
