#include "gpu/engine/schedule.h"

#include "base/checked.h"

#include <stdlib.h>

/* Smaller pieces for one peer share a message. Larger ones gain more from going without a copy. */
enum { BUNDLE_BELOW = 64 << 10 };

/* The copies from one rank to another in a phase. */
typedef struct stream {
    int64_t messages;
    int bundle; /* the task that small pieces join, + 1 */
} stream;

typedef struct scheduler {
    sp_arena *arena;
    const sp_seat *seat;
    sp_phase *phase;
    stream *outgoing, *incoming; /* by peer */
} scheduler;

/* How a move falls into pieces. */
typedef struct cut {
    int dim;
    int64_t rows, row_bytes, per_dim, count;
} cut;

int64_t sp_term_spacing(int terms)
{
    return SP_SLOT_BYTES / terms / 64 * 64;
}

void sp_piece_copy(const sp_piece *piece, const sp_local_shard *source,
                   const sp_local_shard *target, sp_box_copy *copy)
{
    const sp_move *move = piece->move;
    int64_t packed = move->element_bytes;
    copy->run = packed;
    copy->dims = 0;
    for (int dim = move->dims - 1; dim >= piece->dim; dim--) {
        const int64_t size = dim == piece->dim ? piece->rows : move->size[dim];
        const int64_t from = source ? source->stride[dim] : packed;
        const int64_t to = target ? target->stride[dim] : packed;
        const int last = copy->dims - 1;
        packed *= size;
        if (size == 1)
            continue;
        if (last < 0 && from == copy->run && to == copy->run) {
            copy->run *= size;
        } else if (last >= 0 && from == copy->source_stride[last] * copy->size[last] &&
                   to == copy->target_stride[last] * copy->size[last]) {
            copy->size[last] *= size;
        } else {
            copy->size[copy->dims] = size;
            copy->source_stride[copy->dims] = from;
            copy->target_stride[copy->dims++] = to;
        }
    }
}

static bool is_dense(const sp_piece *piece, const sp_local_shard *shard)
{
    sp_box_copy copy;
    sp_piece_copy(piece, shard, NULL, &copy);
    return copy.dims == 0;
}

/* It depends only on what both ends know: the box's size and the number of terms. */
static cut cut_of(const sp_move *move)
{
    const int64_t limit = sp_term_spacing(move->terms);
    cut made = {.dim = move->dims - 1, .row_bytes = move->element_bytes};
    while (made.dim > 0 && move->size[made.dim] <= limit / made.row_bytes)
        made.row_bytes *= move->size[made.dim--];
    made.rows = limit / made.row_bytes;
    made.count = made.per_dim = sp_ceil_div(move->size[made.dim], made.rows);
    for (int dim = 0; dim < made.dim; dim++)
        made.count *= move->size[dim];
    return made;
}

static sp_piece piece_of(const sp_move *move, const cut *by, int64_t index)
{
    const int64_t first_row = index % by->per_dim * by->rows;
    sp_piece piece = {
        .move = move,
        .source_start = move->source_start + first_row * move->source->stride[by->dim],
        .target_start = move->target_start + first_row * move->target->stride[by->dim],
        .rows = sp_min(by->rows, move->size[by->dim] - first_row),
        .dim = by->dim};
    piece.bytes = piece.rows * by->row_bytes;
    index /= by->per_dim;
    for (int dim = by->dim - 1; dim >= 0; index /= move->size[dim--]) {
        piece.source_start += index % move->size[dim] * move->source->stride[dim];
        piece.target_start += index % move->size[dim] * move->target->stride[dim];
    }
    piece.dense_source = is_dense(&piece, move->source);
    piece.dense_target = is_dense(&piece, move->target);
    return piece;
}

static sp_transfer_task *add_task(scheduler *plan, sp_task_list *tasks, int64_t round, int64_t turn,
                                  int pieces)
{
    sp_transfer_task *task = SP_PUSH(plan->arena, tasks);
    task->round = round;
    task->turn = turn;
    task->pieces.items = SP_NEW(plan->arena, sp_piece, pieces);
    task->pieces.capacity = pieces;
    return task;
}

/* In each round a rank serves its nearest neighbour first, so that no receiver is everyone's. */
static void add_to_stream(scheduler *plan, sp_task_list *tasks, stream *pair, const sp_piece *piece)
{
    const int size = plan->seat->size;
    const int distance = (piece->move->target->rank - piece->move->source->rank + size) % size;
    const bool small = piece->bytes < BUNDLE_BELOW;
    sp_transfer_task *task = small && pair->bundle ? &tasks->items[pair->bundle - 1] : NULL;
    if (!task || task->bytes + piece->bytes > SP_SLOT_BYTES) {
        task = add_task(plan, tasks, pair->messages++, distance, 1);
        if (small)
            pair->bundle = tasks->count;
    }
    *SP_PUSH(plan->arena, &task->pieces) = *piece;
    task->bytes += piece->bytes;
}

static void schedule_copy(scheduler *plan, const sp_move *move)
{
    const int source = move->source->rank, target = move->target->rank;
    const cut by = cut_of(move);
    for (int64_t index = 0; index < by.count; index++) {
        const sp_piece piece = piece_of(move, &by, index);
        if (source == target)
            *SP_PUSH(plan->arena, &plan->phase->local) = piece;
        else if (source == plan->seat->rank)
            add_to_stream(plan, &plan->phase->sends, &plan->outgoing[target], &piece);
        else
            add_to_stream(plan, &plan->phase->receives, &plan->incoming[source], &piece);
    }
}

/* Reductions take their turns after a round's copies, in the order of the list. Returns how many
 * moves this rank has of the reduction. */
static int schedule_reduction(scheduler *plan, const sp_move *first, int position)
{
    const bool reduces = first->target->rank == plan->seat->rank;
    const int terms = reduces ? first->terms : 1;
    const cut by = cut_of(first);
    for (int64_t index = 0; index < by.count; index++) {
        sp_transfer_task *task =
            add_task(plan, reduces ? &plan->phase->receives : &plan->phase->sends, index,
                     (int64_t)plan->seat->size + position, terms);
        for (int term = 0; term < terms; term++)
            *SP_PUSH(plan->arena, &task->pieces) = piece_of(first + term, &by, index);
        task->bytes = task->pieces.items[0].bytes;
        task->reduces = reduces;
    }
    return terms;
}

static int compare_tasks(const void *left, const void *right)
{
    const sp_transfer_task *a = left, *b = right;
    if (a->round != b->round)
        return a->round < b->round ? -1 : 1;
    return (a->turn > b->turn) - (a->turn < b->turn);
}

static void sort_tasks(sp_task_list *tasks)
{
    if (tasks->count)
        qsort(tasks->items, (size_t)tasks->count, sizeof *tasks->items, compare_tasks);
}

void sp_schedule_make(sp_arena *arena, const sp_moves *moves, const sp_seat *seat,
                      sp_schedule *schedule)
{
    *schedule = (sp_schedule){0};
    for (int phase = 0; phase < SP_PHASES; phase++) {
        sp_arena *scratch = sp_arena_child(arena);
        scheduler plan = {arena, seat, &schedule->phases[phase],
                          SP_NEW(scratch, stream, seat->size), SP_NEW(scratch, stream, seat->size)};
        for (int at = 0, used; at < moves->list.count; at += used) {
            const sp_move *move = &moves->list.items[at];
            used = 1;
            if (move->phase == phase && move->terms > 1)
                used = schedule_reduction(&plan, move, at);
            else if (move->phase == phase)
                schedule_copy(&plan, move);
        }
        sort_tasks(&plan.phase->sends);
        sort_tasks(&plan.phase->receives);
        sp_arena_destroy(scratch);
    }
}
