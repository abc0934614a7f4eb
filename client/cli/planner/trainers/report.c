#include "client/cli/planner/trainers/report.h"

#include "base/suggest.h"
#include "client/cli/planner/headline.h"

#include <math.h>
#include <string.h>

static const sp_trainer *find_trainer(const char *name)
{
    for (const sp_trainer *trainer = sp_trainers; trainer->name; trainer++)
        if (sp_same_name(name, trainer->name) || sp_same_name(name, trainer->title))
            return trainer;
    return NULL;
}

bool sp_read_trainers(sp_cli *cli, sp_trainer_advice_list *list, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    size_t count;
    char **names = sp_cli_values(cli, "flags-for", &count);
    if (count && (sp_cli_has(cli, "inference") || sp_cli_has(cli, "time-limit")))
        return sp_cli_misused(cli, error,
                              "--flags-for goes with neither --inference nor --time-limit");
    for (size_t i = 0; i < count; i++) {
        const sp_trainer *trainer = find_trainer(sp_trimmed(arena, names[i]));
        if (!trainer)
            return sp_cli_misused(
                cli, error,
                "--flags-for '%s': write torchtitan, torchtitan-0.2, megatron or deepspeed",
                names[i]);
        bool is_new = true;
        for (int known = 0; known < list->count; known++)
            is_new &= list->items[known].trainer != trainer;
        if (is_new)
            SP_PUSH(arena, list)->trainer = trainer;
    }
    return true;
}

bool sp_advise_trainers(sp_cli *cli, const Shardplan__V1__PlanRequest *request,
                        const sp_plan_message *ours, sp_trainer_advice_list *list, sp_error *error)
{
    if (list->count && !ours->summary)
        return sp_fail(error, SP_UNSUPPORTED,
                       "--flags-for: this daemon is too old; upgrade shardpland");
    if (list->count && !ours->summary->length)
        return sp_fail(
            error, SP_INVALID,
            "--flags-for is for language models, and no input of this graph is rows of tokens");
    for (int i = 0; i < list->count; i++)
        if (!sp_find_best_recipe(cli, request, ours, list->items[i].trainer, &list->items[i].best,
                                 error))
            return sp_fail_in(error, "--flags-for %s", list->items[i].trainer->name);
    return true;
}

static sp_trainer_flags flags_of(sp_arena *arena, const sp_plan_message *ours,
                                 const sp_trainer_advice *advice)
{
    sp_trainer_flags flags = {arena};
    advice->trainer->write(&advice->best, &flags);
    const char *own = sp_optimizer_state_dtype(ours);
    const char *theirs = sp_optimizer_state_dtype(advice->best.plan);
    if (own && theirs && strcmp(own, theirs) != 0)
        *SP_PUSH(arena, &flags.notes) = sp_format(
            arena,
            "It keeps the optimizer's state in %s, and our plan in %s; see --parameter-dtype.",
            theirs, own);
    if (advice->best.peak_bytes > advice->best.plan->peak_bytes)
        *SP_PUSH(arena, &flags.notes) = sp_format(
            arena, "Its peak includes %s for whole gradients, which it always keeps.",
            sp_bytes_text(arena, advice->best.peak_bytes - advice->best.plan->peak_bytes));
    return flags;
}

static void append_degree(sp_text *text, const char *name, int64_t degree)
{
    if (degree > 1)
        sp_text_printf(text, "%s%s %lld", text->length ? " + " : "", name, (long long)degree);
}

/* In the terms of its flags, which our plan only comes near. */
static const char *recipe_text(sp_arena *arena, const sp_recipe *r)
{
    static const char *const STAGES[SP_SHARDING_END] = {"", ", ZeRO-1", ", ZeRO-2", ", ZeRO-3"};
    sp_text text = {arena};
    append_degree(&text, "PP", r->pipeline);
    append_degree(&text, "DP", r->replicas * r->shards);
    append_degree(&text, "CP", r->context);
    append_degree(&text, "TP", r->tensor);
    append_degree(&text, "EP", r->plan->summary->expert);
    sp_text_puts(&text, text.length ? STAGES[r->sharding] : "one device");
    if (r->replicas > 1 && r->shards > 1)
        sp_text_printf(&text, " in groups of %lld", (long long)r->shards);
    const size_t blocks = sp_checkpointed_blocks(r->plan);
    if (blocks && r->checkpointing == SP_CHECKPOINT_SOME_BLOCKS)
        sp_text_printf(&text, ", full recomputation in %zu block%s%s", blocks,
                       blocks == 1 ? "" : "s", r->pipeline > 1 ? " a stage" : "");
    else if (blocks)
        sp_text_printf(&text, ", %s recomputation",
                       r->checkpointing == SP_CHECKPOINT_FULL ? "full" : "selective");
    return sp_text_string(&text);
}

/* The share by which its step is longer than ours. */
static double extra_time(const sp_plan_message *ours, const sp_recipe *theirs)
{
    return sp_whole_step_seconds(theirs->plan) / sp_whole_step_seconds(ours) - 1;
}

static void print_advice(sp_cli *cli, const sp_plan_message *ours, const sp_trainer_advice *advice)
{
    sp_arena *arena = sp_cli_arena(cli);
    const sp_plan_message *plan = advice->best.plan;
    if (!plan) {
        sp_cli_print(cli,
                     "\nWith %s: no setting of its flags that was tried fits %s and this batch.\n",
                     advice->trainer->title, sp_bytes_text(arena, ours->options->memory_bytes));
        return;
    }
    const sp_trainer_flags flags = flags_of(arena, ours, advice);
    const double percent = 100 * extra_time(ours, &advice->best);
    sp_cli_print(cli, "\nWith %s: %s\n  Predicted: %s; peak %s\n", advice->trainer->title,
                 recipe_text(arena, &advice->best), sp_speed_text(arena, plan),
                 sp_bytes_text(arena, advice->best.peak_bytes));
    if (fabs(percent) < 0.05)
        sp_cli_print(cli, "  That is as fast as our plan.\n\n");
    else
        sp_cli_print(cli, "  That takes %.1f%% %s time than our plan.\n\n", fabs(percent),
                     percent > 0 ? "more" : "less");
    for (int i = 0; i < flags.lines.count; i++)
        sp_cli_print(cli, "    %s%s\n", flags.lines.items[i],
                     *flags.lines.items[0] == '-' && i + 1 < flags.lines.count ? " \\" : "");
    sp_cli_print(cli, "\n");
    for (int i = 0; i < flags.notes.count; i++)
        sp_cli_print(cli, "  %s\n", flags.notes.items[i]);
    sp_cli_print(cli, "  Priced with this graph's kernels, not its own, as:\n    %s\n",
                 advice->best.options);
}

void sp_print_trainers(sp_cli *cli, const sp_plan_message *ours, const sp_trainer_advice_list *list)
{
    for (int i = 0; i < list->count; i++)
        print_advice(cli, ours, &list->items[i]);
}

static void write_advice(sp_json *json, const sp_plan_message *ours,
                         const sp_trainer_advice *advice)
{
    const sp_plan_message *plan = advice->best.plan;
    const sp_trainer_flags flags = flags_of(sp_json_arena(json), ours, advice);
    sp_json_begin_object(json, advice->trainer->name);
    sp_json_string(json, "scheme", recipe_text(sp_json_arena(json), &advice->best));
    sp_json_strings(json, "flags", flags.lines.items, (size_t)flags.lines.count);
    sp_json_strings(json, "notes", flags.notes.items, (size_t)flags.notes.count);
    sp_json_double(json, "step_seconds", plan->step_seconds);
    sp_json_double(json, "update_seconds", plan->update_seconds);
    sp_json_int(json, "peak_bytes", advice->best.peak_bytes);
    sp_json_double(json, "extra_time", extra_time(ours, &advice->best));
    sp_json_string(json, "priced_as", advice->best.options);
    sp_json_end_object(json);
}

void sp_json_trainers(sp_json *json, const sp_plan_message *ours,
                      const sp_trainer_advice_list *list)
{
    if (!list->count)
        return;
    sp_json_begin_object(json, "trainers");
    for (int i = 0; i < list->count; i++)
        if (list->items[i].best.plan)
            write_advice(json, ours, &list->items[i]);
        else
            sp_json_null(json, list->items[i].trainer->name);
    sp_json_end_object(json);
}
