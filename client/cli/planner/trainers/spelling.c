/* Each trainer's flags. docs/other-trainers.md says which versions they were checked against. */
#include "client/cli/planner/trainers/trainer.h"

#include "base/checked.h"

#include <inttypes.h>
#include <string.h>

#define ADD(flags, list, ...)                                                                      \
    (*SP_PUSH((flags)->arena, &(flags)->list) = sp_format((flags)->arena, __VA_ARGS__))

static void add_degree(sp_trainer_flags *flags, const char *flag, int64_t degree)
{
    ADD(flags, lines, "%s %" PRId64, flag, degree);
}

static int64_t microbatches(const sp_recipe *r)
{
    return r->plan->options->microbatches;
}

/* Of one microbatch on one data-parallel rank. */
static int64_t local_rows(const sp_recipe *r)
{
    return r->plan->summary->rows / microbatches(r) / (r->replicas * r->shards);
}

/* The largest parameter's type stands for all. */
static const Shardplan__V1__TensorType *main_parameter(const sp_plan_message *plan)
{
    const Shardplan__V1__TensorType *largest = plan->types[0];
    double most = -1;
    for (size_t t = 0; t < plan->n_types; t++) {
        double elements = 1;
        for (size_t d = 0; d < plan->types[t]->n_shape; d++)
            elements *= (double)plan->types[t]->shape[d];
        if (plan->types[t]->kind == SHARDPLAN__V1__TENSOR_TYPE__KIND__PARAMETER &&
            elements > most) {
            largest = plan->types[t];
            most = elements;
        }
    }
    return largest;
}

static const char *stored_dtype(const sp_recipe *r)
{
    const Shardplan__V1__TensorType *type = main_parameter(r->plan);
    return *type->stored_dtype ? type->stored_dtype : type->dtype;
}

static const char *compute_dtype(const sp_plan_message *plan)
{
    return *plan->options->compute_dtype ? plan->options->compute_dtype
                                         : main_parameter(plan)->dtype;
}

const char *sp_reduce_dtype_of(const sp_plan_message *plan)
{
    return *plan->options->reduce_dtype ? plan->options->reduce_dtype : compute_dtype(plan);
}

size_t sp_checkpointed_blocks(const sp_plan_message *plan)
{
    size_t most = plan->pipeline ? 0 : plan->n_recomputed_blocks;
    for (size_t c = 0; c < plan->n_chunk_plans; c++)
        if (plan->chunk_plans[c]->n_recomputed_blocks > most)
            most = plan->chunk_plans[c]->n_recomputed_blocks;
    return most;
}

/* As Megatron-LM and DeepSpeed call it; NULL if they have no such. */
static const char *short_dtype(const char *dtype)
{
    return strcmp(dtype, "float32") == 0    ? "fp32"
           : strcmp(dtype, "bfloat16") == 0 ? "bf16"
           : strcmp(dtype, "float16") == 0  ? "fp16"
                                            : NULL;
}

static bool is_titan_dtype(const char *dtype)
{
    return strcmp(dtype, "float32") == 0 || strcmp(dtype, "bfloat16") == 0;
}

/* It counts the embedding and the head as a layer each, and rounds the number of stages up. 0 if
 * no number gives these stages. Without one, a rank of a looped schedule has two. */
static int64_t titan_layers_per_stage(const Shardplan__V1__Pipeline *pipeline)
{
    int64_t layers = 2;
    for (size_t c = 0; c < pipeline->n_chunks; c++)
        layers += (int64_t)pipeline->chunks[c]->n_blocks;
    const int64_t each = sp_ceil_div(layers, (int64_t)pipeline->n_chunks);
    return sp_ceil_div(layers, each) == (int64_t)pipeline->n_chunks ? each : 0;
}

/* What torch.distributed.pipelining asks of the number of microbatches. */
static bool torch_can_schedule(const Shardplan__V1__Pipeline *pipeline, int64_t count)
{
    const int64_t stages = (int64_t)pipeline->n_stages;
    if (strcmp(pipeline->schedule, "interleaved") == 0)
        return count % sp_max(count / stages, 1) == 0;
    return strcmp(pipeline->schedule, "1f1b") != 0 || count >= stages;
}

static bool titan_can_express(const sp_recipe *r)
{
    const Shardplan__V1__Pipeline *pipeline = r->plan->pipeline;
    if (pipeline && !torch_can_schedule(pipeline, microbatches(r)))
        return false;
    if (pipeline && pipeline->n_chunks > 2 * pipeline->n_stages &&
        !titan_layers_per_stage(pipeline))
        return false;
    /* Its selective policy keeps every second product, so it saves more than our cheap level, but
     * less than the next. */
    bool fits_policy = true;
    for (size_t i = 0; i < r->plan->n_recomputation_levels; i++)
        fits_policy &= r->checkpointing != SP_CHECKPOINT_SELECTIVE ||
                       strcmp(r->plan->recomputation_levels[i], "cheap") == 0;
    /* It always shards parameters over the context axis, and takes experts' ranks from the shards'.
     */
    return fits_policy && is_titan_dtype(stored_dtype(r)) &&
           is_titan_dtype(compute_dtype(r->plan)) &&
           (r->context == 1 || r->sharding != SP_UNSHARDED) &&
           r->shards * r->context * r->tensor % r->plan->summary->expert == 0;
}

static void write_titan_degrees(const sp_recipe *r, sp_trainer_flags *flags)
{
    add_degree(flags, "--parallelism.data_parallel_replicate_degree", r->replicas);
    add_degree(flags, "--parallelism.data_parallel_shard_degree", r->shards);
    add_degree(flags, "--parallelism.tensor_parallel_degree", r->tensor);
    add_degree(flags, "--parallelism.context_parallel_degree", r->context);
    add_degree(flags, "--parallelism.expert_parallel_degree", r->plan->summary->expert);
    add_degree(flags, "--parallelism.pipeline_parallel_degree", r->pipeline);
    if (r->shards * r->context > 1)
        ADD(flags, lines, "--parallelism.fsdp_reshard_after_forward %s",
            r->sharding == SP_FULLY_SHARDED ? "always" : "never");
    ADD(flags, lines, "--training.dtype %s", stored_dtype(r));
    ADD(flags, lines, "--training.mixed_precision_param %s", compute_dtype(r->plan));
    if (r->checkpointing == SP_CHECKPOINT_SELECTIVE)
        ADD(flags, notes,
            "Its selective policy also reruns every second product, in all blocks. "
            "That time is not counted.");
}

static void write_titan_stages(const sp_recipe *r, sp_trainer_flags *flags)
{
    const Shardplan__V1__Pipeline *pipeline = r->plan->pipeline;
    ADD(flags, lines, "--parallelism.pipeline_parallel_schedule %s",
        strcmp(pipeline->schedule, "zbv") == 0    ? "ZBVZeroBubble"
        : strcmp(pipeline->schedule, "1f1b") == 0 ? "1F1B"
                                                  : "Interleaved1F1B");
    if (pipeline->n_chunks > 2 * pipeline->n_stages)
        add_degree(flags, "--parallelism.pipeline_parallel_layers_per_stage",
                   titan_layers_per_stage(pipeline));
    ADD(flags, notes,
        "It cuts its stages evenly, which may be slower than the cuts that were priced.");
}

static const char *const TITAN_CHECKPOINTING[SP_CHECKPOINT_END] = {
    "none", "selective", [SP_CHECKPOINT_FULL] = "full"};

static void write_titan(const sp_recipe *r, sp_trainer_flags *flags)
{
    const Shardplan__V1__Summary *summary = r->plan->summary;
    write_titan_degrees(r, flags);
    if (r->pipeline > 1) {
        write_titan_stages(r, flags);
        add_degree(flags, "--parallelism.num_pp_microbatches", microbatches(r));
    }
    if (r->pipeline > 1 || summary->expert > 1)
        ADD(flags, lines, "--training.disable_cuda_graphs");
    add_degree(flags, "--training.max_context_length", summary->length);
    add_degree(flags, "--training.num_tokens_per_microbatch_per_dp_rank",
               sp_saturating_mul(local_rows(r), summary->length));
    add_degree(flags, "--training.num_tokens_per_train_step",
               sp_saturating_mul(summary->rows, summary->length));
    ADD(flags, lines, "activation-checkpoint:%s", TITAN_CHECKPOINTING[r->checkpointing]);
}

static void write_titan_0_2(const sp_recipe *r, sp_trainer_flags *flags)
{
    write_titan_degrees(r, flags);
    if (r->pipeline > 1) {
        write_titan_stages(r, flags);
        add_degree(flags, "--parallelism.pipeline_parallel_microbatch_size", local_rows(r));
    }
    if (r->context > 1)
        ADD(flags, lines, "--parallelism.context_parallel_rotate_method alltoall");
    add_degree(flags, "--training.seq_len", r->plan->summary->length);
    add_degree(flags, "--training.local_batch_size",
               local_rows(r) * (r->pipeline > 1 ? microbatches(r) : 1));
    add_degree(flags, "--training.global_batch_size", r->plan->summary->rows);
    ADD(flags, lines, "--activation_checkpoint.mode %s", TITAN_CHECKPOINTING[r->checkpointing]);
    if (r->checkpointing == SP_CHECKPOINT_SELECTIVE)
        ADD(flags, lines, "--activation_checkpoint.selective_ac_option op");
}

static bool has_short_dtypes(const sp_recipe *r)
{
    return short_dtype(compute_dtype(r->plan)) && short_dtype(sp_reduce_dtype_of(r->plan));
}

static bool megatron_can_express(const sp_recipe *r)
{
    const Shardplan__V1__Pipeline *pipeline = r->plan->pipeline;
    if (pipeline && pipeline->n_chunks > pipeline->n_stages && microbatches(r) % r->pipeline)
        return false;
    /* Experts under tensor parallelism need the sequence split. */
    const Shardplan__V1__Summary *summary = r->plan->summary;
    return has_short_dtypes(r) && (r->replicas == 1 || r->sharding != SP_FULLY_SHARDED) &&
           (summary->expert == 1 || r->tensor == 1 || summary->sequence_parallel);
}

/* "Et*3|t*4|t*4|t*3L" */
static const char *megatron_layout(sp_arena *arena, const Shardplan__V1__Pipeline *pipeline)
{
    sp_text layout = {arena};
    for (size_t c = 0; c < pipeline->n_chunks; c++) {
        sp_text_puts(&layout, c ? "|" : "E");
        if (pipeline->chunks[c]->n_blocks)
            sp_text_printf(&layout, "t*%zu", pipeline->chunks[c]->n_blocks);
    }
    sp_text_puts(&layout, "L");
    return sp_text_string(&layout);
}

static void write_megatron_sharding(const sp_recipe *r, sp_trainer_flags *flags)
{
    ADD(flags, lines, "--overlap-grad-reduce");
    if (r->shards * r->context == 1 || r->sharding == SP_UNSHARDED)
        return;
    ADD(flags, lines, "--use-distributed-optimizer");
    ADD(flags, lines, "--overlap-param-gather");
    if (r->replicas > 1)
        add_degree(flags, "--num-distributed-optimizer-instances", r->replicas);
    if (r->sharding != SP_FULLY_SHARDED)
        return;
    ADD(flags, lines, "--use-megatron-fsdp");
    ADD(flags, lines, "--data-parallel-sharding-strategy optim_grads_params");
    ADD(flags, lines, "--ckpt-format fsdp_dtensor");
}

static void write_megatron(const sp_recipe *r, sp_trainer_flags *flags)
{
    const Shardplan__V1__Summary *summary = r->plan->summary;
    add_degree(flags, "--tensor-model-parallel-size", r->tensor);
    add_degree(flags, "--pipeline-model-parallel-size", r->pipeline);
    add_degree(flags, "--context-parallel-size", r->context);
    add_degree(flags, "--expert-model-parallel-size", summary->expert);
    if (r->tensor > 1 && summary->sequence_parallel)
        ADD(flags, lines, "--sequence-parallel");
    if (r->pipeline > 1)
        ADD(flags, lines, "--pipeline-model-parallel-layout '%s'",
            megatron_layout(flags->arena, r->plan->pipeline));
    if (r->context > 1)
        ADD(flags, lines, "--cp-comm-type p2p");
    if (summary->expert > 1) {
        ADD(flags, lines, "--expert-tensor-parallel-size 1");
        ADD(flags, lines, "--moe-token-dispatcher-type alltoall");
    }
    write_megatron_sharding(r, flags);
    if (r->sharding == SP_FULLY_SHARDED)
        ADD(flags, notes, "Leave CUDA_DEVICE_MAX_CONNECTIONS unset.");
    else if (r->tensor * r->context > 1)
        ADD(flags, notes, "On GPUs before Blackwell, set CUDA_DEVICE_MAX_CONNECTIONS=1.");
    if (sp_checkpointed_blocks(r->plan)) {
        ADD(flags, lines, "--recompute-granularity full");
        ADD(flags, lines, "--recompute-method block");
        ADD(flags, lines, "--recompute-num-layers %zu", sp_checkpointed_blocks(r->plan));
    }
    if (strcmp(compute_dtype(r->plan), "float32") != 0)
        ADD(flags, lines, "--%s", short_dtype(compute_dtype(r->plan)));
    if (strcmp(sp_reduce_dtype_of(r->plan), "bfloat16") == 0)
        ADD(flags, lines, "--grad-reduce-in-bf16");
    add_degree(flags, "--seq-length", summary->length);
    add_degree(flags, "--micro-batch-size", local_rows(r));
    add_degree(flags, "--global-batch-size", summary->rows);
}

static bool deepspeed_can_express(const sp_recipe *r)
{
    /* Stage 2 gathers once a step, and AutoTP does not split the sequence. MiCS is of stage 3. */
    const Shardplan__V1__Summary *summary = r->plan->summary;
    return has_short_dtypes(r) && (r->sharding != SP_KEPT_GATHERED || microbatches(r) == 1) &&
           (r->tensor == 1 || (!summary->sequence_parallel && summary->expert == 1)) &&
           (r->replicas == 1 || r->shards == 1 ||
            (r->sharding == SP_FULLY_SHARDED && summary->expert == 1));
}

static void write_deepspeed(const sp_recipe *r, sp_trainer_flags *flags)
{
    const Shardplan__V1__Summary *summary = r->plan->summary;
    const bool is_hybrid = r->replicas > 1 && r->shards > 1;
    ADD(flags, lines, "{");
    ADD(flags, lines, "  \"train_micro_batch_size_per_gpu\": %" PRId64 ",", local_rows(r));
    ADD(flags, lines, "  \"gradient_accumulation_steps\": %" PRId64 ",", microbatches(r));
    if (strcmp(compute_dtype(r->plan), "float32") != 0)
        ADD(flags, lines, "  \"%s\": {\"enabled\": true},", short_dtype(compute_dtype(r->plan)));
    ADD(flags, lines, "  \"communication_data_type\": \"%s\",",
        short_dtype(sp_reduce_dtype_of(r->plan)));
    if (r->tensor > 1)
        ADD(flags, lines, "  \"tensor_parallel\": {\"autotp_size\": %" PRId64 "},", r->tensor);
    if (summary->expert > 1)
        ADD(flags, lines, "  \"expert_parallel\": {\"enabled\": true, \"autoep_size\": %u},",
            summary->expert);
    ADD(flags, lines, "  \"zero_optimization\": {\"stage\": %d, \"overlap_comm\": true%s}",
        (int)r->sharding,
        is_hybrid ? sp_format(flags->arena, ", \"mics_shard_size\": %" PRId64, r->shards) : "");
    ADD(flags, lines, "}");
    if (is_hybrid)
        ADD(flags, notes, "Build the model under deepspeed.zero.MiCS_Init.");
    if (sp_checkpointed_blocks(r->plan))
        ADD(flags, notes, "Run the model's first %zu blocks under torch.utils.checkpoint.",
            sp_checkpointed_blocks(r->plan));
}

enum {
    DDP = 1 << SP_UNSHARDED,
    ZERO_1 = 1 << SP_HELD_FOR_STEP,
    ZERO_2 = 1 << SP_KEPT_GATHERED,
    ZERO_3 = 1 << SP_FULLY_SHARDED,
    EVERY_BLOCK_ALIKE =
        1 << SP_CHECKPOINT_NONE | 1 << SP_CHECKPOINT_SELECTIVE | 1 << SP_CHECKPOINT_FULL,
    SOME_BLOCKS = 1 << SP_CHECKPOINT_SOME_BLOCKS,
};

/* Under a pipeline, FSDP2 without resharding gathers and reduces once a step. */
const sp_trainer sp_trainers[] = {
    {"torchtitan", "torchtitan", .shardings = DDP | ZERO_2 | ZERO_3, .pipelined_shardings = ZERO_1,
     .checkpointings = EVERY_BLOCK_ALIKE, .has_zero_bubble = true, .attention = "gather",
     .reduces_in_float32 = true, .can_express = titan_can_express, .write = write_titan},
    {"torchtitan-0.2", "torchtitan 0.2", .shardings = DDP | ZERO_2 | ZERO_3,
     .pipelined_shardings = ZERO_1, .checkpointings = EVERY_BLOCK_ALIKE, .has_zero_bubble = true,
     .attention = "ring", .reduces_in_float32 = true, .can_express = titan_can_express,
     .write = write_titan_0_2},
    {"megatron", "Megatron-LM", .shardings = DDP | ZERO_1 | ZERO_3, .pipelined_shardings = ZERO_1,
     .attention = "ring", .checkpointings = SOME_BLOCKS, .keeps_float32_state = true,
     .can_express = megatron_can_express, .write = write_megatron},
    {"deepspeed", "DeepSpeed", .shardings = DDP | ZERO_1 | ZERO_2 | ZERO_3,
     .checkpointings = SOME_BLOCKS, .keeps_float32_state = true,
     .can_express = deepspeed_can_express, .write = write_deepspeed},
    {0},
};
