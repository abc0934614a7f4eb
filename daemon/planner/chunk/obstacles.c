/* Words for why a chunked program's peak is no lower. */
#include "daemon/planner/chunk/chunk.h"

#include "base/text.h"
#include "daemon/planner/program/memory.h"

enum { MOST_NAMED = 3 };

typedef struct obstacle {
    int64_t bytes;
    const char *text;
} obstacle;

static void keep_largest(obstacle *largest, obstacle found)
{
    for (int i = 0; i < MOST_NAMED; i++) {
        if (found.bytes > largest[i].bytes) {
            const obstacle displaced = largest[i];
            largest[i] = found;
            found = displaced;
        }
    }
}

/* The node in `step` that last reads the storage. */
static int reader_of(const sp_instruction *step, const sp_usage *usage, int storage)
{
    int reader = step->origin;
    for (int i = 0; step->loop && i < step->operand_count; i++) {
        const sp_program *body = &step->loop->body;
        for (int s = 0;
             usage->tensors[step->operands[i]].storage == storage && s < body->step_count; s++)
            for (int o = 0; o < body->steps[s].operand_count; o++)
                if (body->steps[s].operands[o] == step->loop->inputs[i].tensor)
                    reader = body->steps[s].origin;
    }
    return reader;
}

static const char *describe(sp_arena *arena, const sp_graph *graph, const sp_program *program,
                            const sp_usage *usage, int storage)
{
    const sp_tensor_usage *held = &usage->tensors[storage];
    const char *name = graph->values[program->tensors[storage].origin].name;
    const char *size = sp_bytes_text(arena, held->storage_bytes);
    if (held->storage_end == program->step_count)
        return sp_format(arena, "'%s' (%s), which the graph returns", name, size);
    if (held->storage_end == held->producer)
        return sp_format(arena, "'%s' (%s)", name, size);
    const sp_node *reader =
        &graph->nodes[reader_of(&program->steps[held->storage_end], usage, storage)];
    return sp_format(arena, "'%s' (%s) for '%s'", name, size, reader->name);
}

static const char *why_whole(const sp_graph *graph, const sp_instruction *step)
{
    if (!graph->nodes[step->origin].op)
        return ", whose op has no rule";
    return step->ordered ? ", which draws random numbers or updates statistics (is the model in "
                           "eval mode?)"
                         : "";
}

const char *sp_chunk_obstacles(sp_arena *arena, const sp_cluster *cluster, const sp_graph *graph,
                               const sp_chunking *chunking)
{
    obstacle largest[MOST_NAMED] = {{0}};
    const sp_instruction *step = NULL;
    for (sp_program program = chunking->program; program.step_count > 0;
         program = step->loop->body) {
        const sp_usage usage = sp_program_measure(arena, cluster, &program);
        for (int t = 0; t < program.tensor_count; t++) {
            const sp_tensor_usage *held = &usage.tensors[t];
            if (held->storage_bytes > 0 && held->producer <= usage.peak_step &&
                held->storage_end >= usage.peak_step)
                keep_largest(largest, (obstacle){held->storage_bytes,
                                                 describe(arena, graph, &program, &usage, t)});
        }
        step = &program.steps[usage.peak_step];
        if (!step->loop)
            break;
    }
    if (!step)
        return "the graph has no nodes";
    sp_text text = {arena};
    sp_text_printf(&text, "it is at %s%s", sp_node_label(arena, &graph->nodes[step->origin]),
                   why_whole(graph, step));
    for (int i = 0; i < MOST_NAMED && largest[i].text; i++)
        sp_text_printf(&text, "%s%s", i ? "; " : ", and holds ", largest[i].text);
    return sp_text_string(&text);
}
