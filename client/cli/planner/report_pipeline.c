#include "client/cli/planner/report_pipeline.h"

#include "base/text.h"
#include "client/cli/table.h"

static void write_stage(sp_json *json, const Shardplan__V1__Pipeline *pipeline, size_t stage)
{
    sp_json_begin_object(json, NULL);
    sp_json_begin_array(json, "blocks");
    for (size_t c = 0; c < pipeline->n_chunks; c++)
        for (size_t b = 0; pipeline->chunks[c]->stage == stage && b < pipeline->chunks[c]->n_blocks;
             b++)
            sp_json_int(json, NULL, pipeline->chunks[c]->blocks[b]);
    sp_json_end_array(json);
    sp_json_double(json, "seconds", pipeline->stages[stage]->seconds);
    sp_json_int(json, "peak_bytes", pipeline->stages[stage]->peak_bytes);
    sp_json_end_object(json);
}

static void write_pipeline(sp_json *json, const Shardplan__V1__Pipeline *pipeline)
{
    sp_json_begin_object(json, "pipeline");
    sp_json_string(json, "schedule", pipeline->schedule);
    sp_json_int(json, "stage_chunks", (int64_t)(pipeline->n_chunks / pipeline->n_stages));
    sp_json_double(json, "bubble_seconds", pipeline->bubble_seconds);
    sp_json_begin_array(json, "stages");
    for (size_t stage = 0; stage < pipeline->n_stages; stage++)
        write_stage(json, pipeline, stage);
    sp_json_end_array(json);
    sp_json_end_object(json);
}

void sp_json_pipeline_keys(sp_json *json, const sp_plan_message *plan)
{
    if (plan->pipeline)
        write_pipeline(json, plan->pipeline);
    else
        sp_json_null(json, "pipeline");
    const int64_t microbatches = plan->options->microbatches ? plan->options->microbatches : 1;
    sp_json_int(json, "microbatches", microbatches);
    if (plan->summary && plan->summary->rows)
        sp_json_int(json, "microbatch_size", plan->summary->rows / microbatches);
    else
        sp_json_null(json, "microbatch_size");
    sp_json_begin_array(json, "candidates");
    for (size_t i = 0; i < plan->n_candidates; i++)
        sp_json_message(json, NULL, plan->candidates[i], SP_WRITE_DEFAULTS);
    sp_json_end_array(json);
}

static void add_cell(sp_arena *arena, sp_report_table *table, const char *text)
{
    *SP_PUSH(arena, &table->cells) = text;
}

/* "start+0-2, 16-19, end": blocks by number, and what lies before and after them. */
static const char *contents_text(sp_arena *arena, const sp_plan_message *plan, size_t stage)
{
    const Shardplan__V1__Pipeline *pipeline = plan->pipeline;
    sp_text text = {arena};
    for (size_t c = 0; c < pipeline->n_chunks; c++) {
        const Shardplan__V1__PipelineChunk *chunk = pipeline->chunks[c];
        if (chunk->stage != stage)
            continue;
        const bool has_nodes = plan->n_nodes > 0, has_blocks = chunk->n_blocks > 0;
        const bool starts = !c && has_nodes && plan->nodes[0]->block < 0;
        const bool ends =
            c + 1 == pipeline->n_chunks && has_nodes && plan->nodes[plan->n_nodes - 1]->block < 0;
        sp_text_printf(&text, "%s%s%s", text.length ? ", " : "", starts ? "start" : "",
                       starts && has_blocks ? "+" : "");
        if (has_blocks)
            sp_text_printf(&text, "%u", chunk->blocks[0]);
        if (chunk->n_blocks > 1)
            sp_text_printf(&text, "-%u", chunk->blocks[chunk->n_blocks - 1]);
        sp_text_puts(&text, ends ? (has_blocks ? "+end" : "end") : starts || has_blocks ? "" : "-");
    }
    return sp_text_string(&text);
}

const char *sp_spread_text(sp_arena *arena, const sp_plan_message *plan)
{
    const unsigned count = plan->options->microbatches ? plan->options->microbatches : 1;
    sp_text text = {arena};
    sp_text_printf(&text, "%u microbatch%s", count, count == 1 ? "" : "es");
    if (plan->pipeline)
        sp_text_printf(&text, ", %s:", plan->pipeline->schedule);
    for (size_t stage = 0; plan->pipeline && stage < plan->pipeline->n_stages; stage++)
        sp_text_printf(&text, "%s %s", stage ? " |" : "", contents_text(arena, plan, stage));
    return sp_text_string(&text);
}

sp_report_table sp_stage_table(sp_arena *arena, const sp_plan_message *plan)
{
    const Shardplan__V1__Pipeline *pipeline = plan->pipeline;
    sp_report_table table = {.columns = ">stage|>busy|>peak memory|blocks", .column_count = 4};
    if (!pipeline)
        return table;
    const size_t chunks = pipeline->n_chunks / pipeline->n_stages;
    table.title = sp_format(
        arena, "Pipeline: %s, %zu chunk%s on each stage; the bubble is %s, %.1f%% of the step",
        pipeline->schedule, chunks, chunks == 1 ? "" : "s",
        sp_seconds_text(arena, pipeline->bubble_seconds),
        plan->step_seconds > 0 ? 100 * pipeline->bubble_seconds / plan->step_seconds : 0);
    for (size_t stage = 0; stage < pipeline->n_stages; stage++) {
        add_cell(arena, &table, sp_format(arena, "%zu", stage));
        add_cell(arena, &table, sp_seconds_text(arena, pipeline->stages[stage]->seconds));
        add_cell(arena, &table, sp_bytes_text(arena, pipeline->stages[stage]->peak_bytes));
        add_cell(arena, &table, contents_text(arena, plan, stage));
    }
    return table;
}

sp_report_table sp_candidate_table(sp_arena *arena, const sp_plan_message *plan)
{
    sp_report_table table = {"Candidates that lost",
                             "mesh|>stages|schedule|>microbatches|>step time|why", 6};
    for (size_t i = 0; i < plan->n_candidates; i++) {
        const Shardplan__V1__JobCandidate *lost = plan->candidates[i];
        add_cell(arena, &table, sp_sizes_text(arena, lost->mesh, lost->n_mesh));
        add_cell(arena, &table, sp_format(arena, "%u", lost->stages));
        add_cell(arena, &table,
                 lost->stage_chunks > 1
                     ? sp_format(arena, "%s, %u chunks", lost->schedule, lost->stage_chunks)
                     : lost->schedule);
        add_cell(
            arena, &table,
            sp_format(arena, "%u of %lld", lost->microbatches, (long long)lost->microbatch_size));
        add_cell(arena, &table,
                 lost->step_seconds > 0 ? sp_seconds_text(arena, lost->step_seconds) : "");
        add_cell(arena, &table, lost->reason);
    }
    return table;
}

static void print_table(sp_cli *cli, sp_report_table contents)
{
    if (!contents.cells.count)
        return;
    sp_table *table = sp_table_create(cli, contents.columns);
    for (int i = 0; i < contents.cells.count; i++)
        sp_table_cell(table, "%s", contents.cells.items[i]);
    sp_cli_print(cli, "\n%s\n", contents.title);
    sp_table_print(table, 2);
}

void sp_print_pipeline(sp_cli *cli, const sp_plan_message *plan)
{
    print_table(cli, sp_stage_table(sp_cli_arena(cli), plan));
    print_table(cli, sp_candidate_table(sp_cli_arena(cli), plan));
}
