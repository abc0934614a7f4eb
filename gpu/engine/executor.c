#include "gpu/engine/executor.h"

#include "base/checked.h"
#include "gpu/engine/file_boxes.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>

enum { MOST_FLIGHTS = 128, MOST_SLOTS = 64, MOST_BOXES = 256 };

/* A reply often comes sooner than a sleep and its wake-up take. The wait yields the core. */
static const double PATIENCE_SECONDS = 100e-6;

/* A send packs and then travels. A receive travels and then unpacks. */
typedef enum flight_stage { IDLE, PACKING, TRAVELLING, UNPACKING } flight_stage;

/* A task under way. */
typedef struct flight {
    flight_stage stage;
    const sp_transfer_task *task;
    char *slot; /* NULL if the message is the shard's own memory */
    sp_parcel parcel;
    int pending;
    uint64_t ticket;
} flight;

/* One direction. Each has its own slots, so that sends cannot starve receives. */
typedef struct lane {
    const sp_task_list *tasks;
    int started, oldest; /* tasks before `oldest` have ended */
    flight flights[MOST_FLIGHTS];
    char *free_slots[MOST_SLOTS];
    int free_count;
} lane;

struct sp_executor {
    sp_fabric *fabric;
    sp_device *device;
    sp_traffic *traffic;
    int wake;
    bool direct, on_device; /* UCX takes the shards' memory; that memory is CUDA's */
    lane sends, receives;
    sp_box_copy boxes[MOST_BOXES]; /* for the next launch */
    int box_count;
    const char *terms[SP_MAX_REDUCED_TERMS];
    char *file_window; /* once a file needs it */
    char *bounce;      /* a slot between files and kernels, which the host and kernels can use */

    void *const *shards; /* of the run */
    sp_error failure;
};

/* ---- Pieces: into and out of staging ---- */

static char *source_of(const sp_executor *run, const sp_piece *piece)
{
    return (char *)run->shards[piece->move->source->pointer] + piece->source_start;
}

static char *target_of(const sp_executor *run, const sp_piece *piece)
{
    return (char *)run->shards[piece->move->target->pointer] + piece->target_start;
}

static bool has_dense_source(const sp_piece *piece)
{
    return piece->dense_source && piece->move->source->pointer >= 0;
}

static bool has_dense_target(const sp_piece *piece)
{
    return piece->dense_target && piece->move->target->pointer >= 0;
}

static void launch_boxes(sp_executor *run)
{
    if (run->box_count)
        run->device->copy(run->device, run->boxes, run->box_count);
    run->box_count = 0;
}

static sp_box_copy *next_box(sp_executor *run)
{
    if (run->box_count == MOST_BOXES)
        launch_boxes(run);
    return &run->boxes[run->box_count++];
}

/* A ticket for every kernel asked for so far. */
static uint64_t fence(sp_executor *run)
{
    launch_boxes(run);
    return run->device->fence(run->device);
}

static bool is_done(const sp_executor *run, uint64_t ticket)
{
    return run->device->finished(run->device) >= ticket;
}

/* False after a failure: nothing more is then read from or written to a file. */
static bool can_use_files(sp_executor *run)
{
    if (!run->file_window && !(run->file_window = malloc(SP_FILE_WINDOW_BYTES)))
        sp_error_set(&run->failure, SP_EXHAUSTED, "out of memory");
    return !run->failure.code;
}

/* Before the host touches what kernels use. A file is slower than any of them. */
static void finish_kernels(sp_executor *run)
{
    launch_boxes(run);
    run->device->drain(run->device);
    run->device->healthy(run->device, &run->failure);
}

static bool is_for_host(const sp_executor *run, const char *slot)
{
    return !run->on_device || slot == run->bounce;
}

static void read_piece(sp_executor *run, const sp_piece *piece, char *packed)
{
    const sp_local_shard *shard = piece->move->source;
    sp_box_copy box = {.target = is_for_host(run, packed) ? packed : run->bounce};
    sp_piece_copy(piece, shard, NULL, &box);
    if (box.target == run->bounce)
        finish_kernels(run);
    if (can_use_files(run))
        sp_file_read_box(shard->file, shard->file_offset + piece->source_start, &box,
                         run->file_window, &run->failure);
    if (box.target != packed)
        *next_box(run) =
            (sp_box_copy){.source = run->bounce, .target = packed, .run = piece->bytes};
}

static void write_piece(sp_executor *run, const sp_piece *piece, const char *packed)
{
    const sp_local_shard *shard = piece->move->target;
    sp_box_copy box = {.source = is_for_host(run, packed) ? packed : run->bounce};
    sp_piece_copy(piece, NULL, shard, &box);
    if (box.source != packed) {
        launch_boxes(run); /* the boxes of one launch run in any order */
        *next_box(run) =
            (sp_box_copy){.source = packed, .target = run->bounce, .run = piece->bytes};
    }
    finish_kernels(run);
    if (can_use_files(run))
        sp_file_write_box(shard->file, shard->file_offset + piece->target_start, &box,
                          run->file_window, &run->failure);
}

static void pack(sp_executor *run, const sp_piece *piece, char *packed)
{
    if (piece->move->source->file) {
        read_piece(run, piece, packed);
        return;
    }
    sp_box_copy *box = next_box(run);
    sp_piece_copy(piece, piece->move->source, NULL, box);
    box->source = source_of(run, piece);
    box->target = packed;
}

static void unpack(sp_executor *run, const sp_piece *piece, const char *packed)
{
    if (piece->move->target->file) {
        write_piece(run, piece, packed);
        return;
    }
    sp_box_copy *box = next_box(run);
    sp_piece_copy(piece, NULL, piece->move->target, box);
    box->source = packed;
    box->target = target_of(run, piece);
}

static void copy_locally(sp_executor *run, const sp_piece *piece)
{
    const sp_move *move = piece->move;
    if (!move->source->file && !move->target->file) {
        sp_box_copy *box = next_box(run);
        sp_piece_copy(piece, move->source, move->target, box);
        box->source = source_of(run, piece);
        box->target = target_of(run, piece);
    } else if (run->device->host_memory && has_dense_source(piece)) {
        write_piece(run, piece, source_of(run, piece));
    } else if (run->device->host_memory && has_dense_target(piece)) {
        read_piece(run, piece, target_of(run, piece));
    } else {
        launch_boxes(run);
        pack(run, piece, run->bounce);
        unpack(run, piece, run->bounce);
    }
    run->traffic->written_bytes += piece->bytes;
}

static bool is_local(const sp_piece *piece)
{
    return piece->move->source->rank == piece->move->target->rank;
}

static char *term_place(const flight *active, int term)
{
    return active->slot + term * sp_term_spacing(active->task->pieces.count);
}

static void reduce(sp_executor *run, const flight *active)
{
    const sp_transfer_task *task = active->task;
    const sp_piece *pieces = task->pieces.items;
    for (int term = 0; term < task->pieces.count; term++) {
        run->terms[term] = term_place(active, term);
        if (is_local(&pieces[term]) && has_dense_source(&pieces[term]))
            run->terms[term] = source_of(run, &pieces[term]);
        else if (is_local(&pieces[term]))
            pack(run, &pieces[term], term_place(active, term));
    }
    launch_boxes(run);
    const sp_move *move = pieces->move;
    const bool in_place = has_dense_target(pieces);
    run->device->reduce(run->device,
                        &(sp_reduce){.terms = run->terms,
                                     .term_count = task->pieces.count,
                                     .target = in_place ? target_of(run, pieces) : active->slot,
                                     .elements = task->bytes / sp_dtype_bytes(move->reduced_as),
                                     .dtype = move->reduced_as,
                                     .reduction = move->reduction});
    if (!in_place)
        unpack(run, pieces, active->slot);
}

/* ---- Flights ---- */

static sp_parcel parcel_of(const sp_executor *run, flight *active, int peer, uint64_t number,
                           char *data)
{
    return (sp_parcel){peer,           number,          data, (size_t)active->task->bytes,
                       run->on_device, &active->pending};
}

static void start_send(sp_executor *run, flight *active)
{
    const sp_transfer_task *task = active->task;
    const sp_piece *pieces = task->pieces.items;
    const int peer = pieces->move->target->rank;
    active->parcel = parcel_of(run, active, peer, sp_fabric_next_send(run->fabric, peer),
                               active->slot ? active->slot : source_of(run, pieces));
    active->stage = PACKING;
    if (!active->slot)
        return;
    char *packed = active->slot;
    for (int i = 0; i < task->pieces.count; packed += pieces[i++].bytes)
        pack(run, &pieces[i], packed);
    active->ticket = fence(run);
}

static void receive_from(sp_executor *run, flight *active, const sp_piece *piece, char *data)
{
    const int peer = piece->move->source->rank;
    const sp_parcel parcel =
        parcel_of(run, active, peer, sp_fabric_next_receive(run->fabric, peer), data);
    sp_fabric_receive(run->fabric, &parcel);
}

static void start_receive(sp_executor *run, flight *active)
{
    const sp_transfer_task *task = active->task;
    const sp_piece *pieces = task->pieces.items;
    active->stage = TRAVELLING;
    if (!task->reduces) {
        receive_from(run, active, pieces, active->slot ? active->slot : target_of(run, pieces));
        return;
    }
    for (int term = 0; term < task->pieces.count; term++)
        if (!is_local(&pieces[term]))
            receive_from(run, active, &pieces[term], term_place(active, term));
}

static void finish_receive(sp_executor *run, flight *active)
{
    const sp_transfer_task *task = active->task;
    const sp_piece *pieces = task->pieces.items;
    if (task->reduces) {
        reduce(run, active);
    } else if (active->slot) {
        const char *packed = active->slot;
        for (int i = 0; i < task->pieces.count; packed += pieces[i++].bytes)
            unpack(run, &pieces[i], packed);
    }
    active->ticket = active->slot ? fence(run) : 0;
    run->traffic->written_bytes += task->bytes;
}

/* Takes a flight as far as it can go now. False if that is nowhere. */
static bool advance_flight(sp_executor *run, lane *way, flight *active)
{
    const flight_stage before = active->stage;
    if (active->stage == PACKING && is_done(run, active->ticket) && !run->failure.code) {
        sp_fabric_send(run->fabric, &active->parcel);
        run->traffic->sent_bytes += active->task->bytes;
        active->stage = TRAVELLING;
    }
    if (active->stage == TRAVELLING && !active->pending) {
        if (way == &run->receives)
            finish_receive(run, active);
        active->stage = UNPACKING;
    }
    if (active->stage == UNPACKING && is_done(run, active->ticket)) {
        if (active->slot)
            way->free_slots[way->free_count++] = active->slot;
        active->stage = IDLE;
    }
    return active->stage != before;
}

static bool needs_slot(const sp_executor *run, const lane *way, const sp_transfer_task *task)
{
    const sp_piece *piece = task->pieces.items;
    return !run->direct || task->pieces.count > 1 ||
           !(way == &run->sends ? has_dense_source(piece) : has_dense_target(piece));
}

/* Starts the lane's next task, if there is room for it. */
static bool start_flight(sp_executor *run, lane *way)
{
    if (way->started == way->tasks->count || way->started - way->oldest == MOST_FLIGHTS)
        return false;
    const sp_transfer_task *task = &way->tasks->items[way->started];
    const bool staged = needs_slot(run, way, task);
    if (staged && !way->free_count)
        return false;
    flight *active = &way->flights[way->started++ % MOST_FLIGHTS];
    *active = (flight){.task = task, .slot = staged ? way->free_slots[--way->free_count] : NULL};
    (way == &run->sends ? start_send : start_receive)(run, active);
    advance_flight(run, way, active);
    return true;
}

static bool advance_lane(sp_executor *run, lane *way)
{
    bool moved = false;
    for (int i = way->oldest; i < way->started; i++)
        moved |= advance_flight(run, way, &way->flights[i % MOST_FLIGHTS]);
    while (way->oldest < way->started && way->flights[way->oldest % MOST_FLIGHTS].stage == IDLE)
        way->oldest++;
    while (start_flight(run, way))
        moved = true;
    return moved;
}

/* ---- Runs ---- */

static bool fail_at_deadline(const sp_executor *run, sp_error *error)
{
    const int peer = sp_fabric_awaited_peer(run->fabric);
    if (peer < 0)
        return sp_fail(error, SP_DEADLINE, "the transfer did not end by its deadline");
    return sp_fail(error, SP_DEADLINE,
                   "the transfer was still waiting for rank %d at its deadline; that rank is "
                   "stopped, slow, or not running the same transfer",
                   peer);
}

static bool may_go_on(sp_executor *run, const sp_stop *stop, sp_error *error)
{
    if (run->failure.code) {
        *error = run->failure;
        return false;
    }
    if (sp_stop_cancelled(stop))
        return sp_fail(error, SP_CANCELLED, "the transfer was cancelled");
    return sp_fabric_healthy(run->fabric, error) &&
           (!sp_stop_due(stop) || fail_at_deadline(run, error));
}

/* For a turn in which nothing could be done. `since` is when such turns began, or 0. */
static void idle(sp_executor *run, double *since)
{
    const double now = sp_now();
    if (*since == 0)
        *since = now;
    if (now - *since < PATIENCE_SECONDS) {
        sched_yield();
        return;
    }
    eventfd_t wakes;
    if (run->device->healthy(run->device, &run->failure))
        sp_fabric_sleep(run->fabric, run->wake);
    if (!run->device->host_memory)
        eventfd_read(run->wake, &wakes);
}

static bool await_kernels(sp_executor *run, const sp_stop *stop, sp_error *error)
{
    double idle_since = 0;
    for (const uint64_t ticket = fence(run); !is_done(run, ticket);) {
        if (!may_go_on(run, stop, error))
            return false;
        if (!sp_fabric_progress(run->fabric))
            idle(run, &idle_since);
    }
    return true;
}

static void begin_lane(lane *way, const sp_task_list *tasks)
{
    way->tasks = tasks;
    way->started = way->oldest = 0;
}

static bool lane_is_through(const lane *way)
{
    return way->oldest == way->tasks->count;
}

/* Local copies fill the time in which messages travel. */
static bool run_phase(sp_executor *run, const sp_phase *phase, const sp_stop *stop, sp_error *error)
{
    begin_lane(&run->sends, &phase->sends);
    begin_lane(&run->receives, &phase->receives);
    int copied = 0;
    double idle_since = 0;
    while (!lane_is_through(&run->sends) || !lane_is_through(&run->receives) ||
           copied < phase->local.count) {
        bool moved = advance_lane(run, &run->sends);
        moved |= advance_lane(run, &run->receives);
        moved |= sp_fabric_progress(run->fabric);
        if (!moved && copied < phase->local.count) {
            for (int i = 0; i < run->device->boxes_per_launch && copied < phase->local.count; i++)
                copy_locally(run, &phase->local.items[copied++]);
            launch_boxes(run);
            moved = true;
        }
        if (!may_go_on(run, stop, error))
            return false;
        if (moved)
            idle_since = 0;
        else if (!lane_is_through(&run->sends) || !lane_is_through(&run->receives))
            idle(run, &idle_since);
    }
    return await_kernels(run, stop, error);
}

bool sp_executor_run(sp_executor *run, const sp_schedule *schedule, void *const *shards, void *mark,
                     const sp_stop *stop, sp_error *error)
{
    run->shards = shards;
    run->device->follow(run->device, mark);
    bool done = may_go_on(run, stop, error) && await_kernels(run, stop, error);
    for (int phase = 0; done && phase < SP_PHASES; phase++)
        done = run_phase(run, &schedule->phases[phase], stop, error);
    if (!done) {
        sp_fabric_abort(run->fabric, error);
        run->device->drain(run->device);
    }
    return done;
}

static void give_slots(lane *way, char *staging, int count)
{
    while (way->free_count < count) {
        way->free_slots[way->free_count] = staging + (size_t)way->free_count * SP_SLOT_BYTES;
        way->free_count++;
    }
}

sp_executor *sp_executor_create(sp_fabric *fabric, sp_device *device, size_t staging_bytes,
                                int wake, sp_traffic *traffic, sp_error *error)
{
    /* Two slots each way at the least: one is filled while the other travels. */
    const int slots =
        (int)sp_min(MOST_SLOTS, sp_max(2, (int64_t)(staging_bytes / SP_SLOT_BYTES / 2)));
    const size_t lane_bytes = (size_t)slots * SP_SLOT_BYTES;
    const bool on_device = !device->host_memory && sp_fabric_takes_cuda(fabric);
    char *bounce = device->staging(device, SP_SLOT_BYTES + (on_device ? 0 : 2 * lane_bytes), true);
    char *staging = !bounce     ? NULL
                    : on_device ? device->staging(device, 2 * lane_bytes, false)
                                : bounce + SP_SLOT_BYTES;
    sp_executor *run = staging ? calloc(1, sizeof *run) : NULL;
    if (!run) {
        sp_error_set(error, SP_EXHAUSTED, "no memory for %d MiB of staging", 2 * slots);
        return NULL;
    }
    run->fabric = fabric;
    run->device = device;
    run->traffic = traffic;
    run->wake = wake;
    run->on_device = on_device;
    run->bounce = bounce;
    sp_fabric_register(fabric, staging, 2 * lane_bytes, on_device);
    run->direct = device->host_memory || on_device;
    give_slots(&run->sends, staging, slots);
    give_slots(&run->receives, staging + lane_bytes, slots);
    return run;
}

void sp_executor_destroy(sp_executor *run)
{
    free(run->file_window);
    free(run);
}
