/* The engine's interface, and its queue of runs. Whichever thread waits for a run drives the
 * queue. The engine's own thread does so only for runs that nobody waits for yet, and tends the
 * fabric between runs. */
#include "gpu/engine/engine.h"

#include "gpu/engine/executor.h"
#include "gpu/engine/job_files.h"
#include "proto/message.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

enum { DEFAULT_STAGING_BYTES = 16 << 20 };
/* After a run, the pauses between rounds of tending double from the first to the longest. */
enum { FIRST_PAUSE_MS = 2, LONGEST_PAUSE_MS = 128 };
static const size_t MOST_BATCH_BYTES = (size_t)2 << 30;

struct sp_batch {
    sp_engine *engine;
    sp_arena *arena;
    sp_moves moves;
    sp_schedule schedule;
    sp_job_files files;
    bool published;
};

struct sp_run {
    STAILQ_ENTRY(sp_run) link;
    sp_batch *batch;
    void *const *shards;
    void *mark;
    double timeout_seconds;
    bool ended, done;
    void *kept_shards[];
};

struct sp_engine {
    sp_fabric *fabric;
    sp_device *device;
    sp_executor *executor;
    sp_seat seat;
    int wake;
    sp_traffic traffic;
    atomic_bool cancelled;
    sp_error breakage; /* written once, by the thread that drives */

    pthread_mutex_t lock;
    pthread_cond_t run_ended, run_unattended;
    STAILQ_HEAD(, sp_run) queue;
    bool driven, has_thread, closing;
    int pause_ms;
    pthread_t thread;
};

static _Thread_local sp_error last_error;

const char *sp_engine_error(void)
{
    return last_error.message;
}

static int status_of(bool done)
{
    return done ? SP_OK : (int)last_error.code;
}

static void *out_of_memory(sp_error *error)
{
    sp_error_set(error, SP_EXHAUSTED, "out of memory");
    return NULL;
}

/* ---- The queue ---- */

static bool execute(sp_engine *engine, const sp_run *run)
{
    if (engine->breakage.code) {
        engine->device->follow(engine->device, run->mark);
        return false;
    }
    const sp_stop stop = {&engine->cancelled,
                          run->timeout_seconds > 0 ? sp_now() + run->timeout_seconds : 0};
    return sp_executor_run(engine->executor, &run->batch->schedule, run->shards, run->mark, &stop,
                           &engine->breakage);
}

/* With the lock held. It is let go meanwhile. */
static void drive_first_run(sp_engine *engine)
{
    sp_run *run = STAILQ_FIRST(&engine->queue);
    STAILQ_REMOVE_HEAD(&engine->queue, link);
    engine->driven = true;
    pthread_mutex_unlock(&engine->lock);
    const bool done = execute(engine, run);
    pthread_mutex_lock(&engine->lock);
    engine->driven = false;
    run->done = done;
    run->ended = true;
    pthread_cond_broadcast(&engine->run_ended);
    if (!STAILQ_EMPTY(&engine->queue) || engine->pause_ms > 4 * FIRST_PAUSE_MS)
        pthread_cond_signal(&engine->run_unattended);
    engine->pause_ms = FIRST_PAUSE_MS;
}

/* With the lock held. A run can end while UCX still holds the tail of a message or a receipt that
 * a peer is waiting for. Flushing would need that peer, and sleeping on UCX's events would take
 * them from the next run, so this looks in now and then. */
static void tend(sp_engine *engine)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    const int64_t nanoseconds = until.tv_nsec + engine->pause_ms * 1000000L;
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    if (pthread_cond_timedwait(&engine->run_unattended, &engine->lock, &until) == 0)
        return;
    if (!engine->driven && !engine->breakage.code && sp_fabric_progress(engine->fabric))
        engine->pause_ms = FIRST_PAUSE_MS;
    else if (engine->pause_ms < LONGEST_PAUSE_MS)
        engine->pause_ms *= 2;
}

static void *drive_in_background(void *context)
{
    sp_engine *engine = context;
    pthread_mutex_lock(&engine->lock);
    while (!engine->closing) {
        if (engine->driven || STAILQ_EMPTY(&engine->queue))
            tend(engine);
        else
            drive_first_run(engine);
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

/* With the lock held. */
static bool await_run(sp_engine *engine, const sp_run *run)
{
    while (!run->ended) {
        if (engine->driven)
            pthread_cond_wait(&engine->run_ended, &engine->lock);
        else
            drive_first_run(engine);
    }
    if (!run->done)
        last_error = engine->breakage;
    return run->done;
}

/* Signals are left to the program's own threads. */
static bool start_thread(sp_engine *engine)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int failure = pthread_create(&engine->thread, NULL, drive_in_background, engine);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    engine->has_thread = !failure;
    return !failure ||
           sp_fail(&last_error, SP_EXHAUSTED, "cannot start a thread: %s", strerror(failure));
}

static bool describe_run(sp_batch *batch, void *const *shards, const sp_run_options *options,
                         sp_run *run)
{
    const sp_run_options chosen = options ? *options : (sp_run_options){0};
    for (int i = 0; i < batch->moves.in_memory.count; i++)
        if (batch->moves.in_memory.items[i]->bytes && !(shards && shards[i]))
            return sp_fail(&last_error, SP_INVALID, "shard %d of this rank has no memory", i);
    *run = (sp_run){.batch = batch, .shards = shards, .timeout_seconds = chosen.timeout_seconds};
    sp_device *device = batch->engine->device;
    return device->mark(device, chosen.stream, chosen.event, &run->mark, &last_error);
}

int sp_batch_run(sp_batch *batch, void *const *shards, const sp_run_options *options)
{
    sp_engine *engine = batch->engine;
    sp_run run;
    if (!describe_run(batch, shards, options, &run))
        return status_of(false);
    pthread_mutex_lock(&engine->lock);
    STAILQ_INSERT_TAIL(&engine->queue, &run, link);
    const bool done = await_run(engine, &run);
    pthread_mutex_unlock(&engine->lock);
    return status_of(done);
}

int sp_batch_start(sp_batch *batch, void *const *shards, const sp_run_options *options,
                   sp_run **started)
{
    sp_engine *engine = batch->engine;
    const size_t shard_bytes = (size_t)batch->moves.in_memory.count * sizeof *shards;
    sp_run *run = malloc(sizeof *run + shard_bytes);
    if (!run)
        return status_of(out_of_memory(&last_error));
    if (!describe_run(batch, shards, options, run)) {
        free(run);
        return status_of(false);
    }
    run->shards = shards ? memcpy(run->kept_shards, shards, shard_bytes) : NULL;
    pthread_mutex_lock(&engine->lock);
    STAILQ_INSERT_TAIL(&engine->queue, run, link);
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_signal(&engine->run_unattended);
    *started = run;
    return SP_OK;
}

int sp_run_wait(sp_run *run)
{
    sp_engine *engine = run->batch->engine;
    pthread_mutex_lock(&engine->lock);
    const bool done = await_run(engine, run);
    pthread_mutex_unlock(&engine->lock);
    free(run);
    return status_of(done);
}

/* ---- Batches ---- */

typedef struct preparation {
    sp_batch *batch;
    const sp_seat *seat;
    const Shardplan__V1__TransferBatch *message; /* NULL: it is in `packed` */
    sp_bytes packed;
    const char *const *folders; /* for an assignment */
    size_t folder_count;
} preparation;

static bool prepare_assignment(void *context, sp_error *error)
{
    const preparation *given = context;
    sp_batch *batch = given->batch;
    const Shardplan__V1__Assignment *assignment = sp_message_unpack(
        batch->arena, &shardplan__v1__assignment__descriptor, given->packed, error);
    if (!assignment)
        return false;
    sp_seat seat = *given->seat;
    if (!assignment->batch || assignment->rank != (uint32_t)seat.rank ||
        assignment->size != (uint32_t)seat.size)
        return sp_fail(error, SP_INVALID, "the assignment has no list for rank %d of %d", seat.rank,
                       seat.size);
    sp_folders folders = {0};
    for (size_t i = 0; i < given->folder_count; i++)
        if (!sp_folders_allow(batch->arena, &folders, given->folders[i], error))
            return false;
    batch->files = sp_job_files_of(batch->arena, assignment);
    seat.files = batch->files.files;
    seat.file_count = assignment->n_files;
    if (!sp_moves_read(batch->arena, assignment->batch, &seat, &batch->moves, error))
        return false;
    sp_schedule_make(batch->arena, &batch->moves, &seat, &batch->schedule);
    return sp_job_files_open(&batch->files, &folders, error);
}

static bool prepare_list(void *context, sp_error *error)
{
    const preparation *given = context;
    sp_batch *batch = given->batch;
    sp_arena *scratch = sp_arena_child(batch->arena);
    const Shardplan__V1__TransferBatch *message =
        given->message ? given->message
                       : sp_message_unpack(scratch, &shardplan__v1__transfer_batch__descriptor,
                                           given->packed, error);
    if (!message || !sp_moves_read(batch->arena, message, given->seat, &batch->moves, error))
        return false;
    sp_arena_destroy(scratch);
    sp_schedule_make(batch->arena, &batch->moves, given->seat, &batch->schedule);
    return true;
}

static sp_batch *prepare(sp_engine *engine, bool (*how)(void *, sp_error *), preparation *given,
                         sp_error *error)
{
    sp_arena *arena = sp_arena_create(MOST_BATCH_BYTES);
    given->batch = arena ? sp_try_alloc(arena, 1, sizeof *given->batch) : NULL;
    if (!given->batch) {
        sp_arena_destroy(arena);
        return out_of_memory(error);
    }
    *given->batch = (sp_batch){.engine = engine, .arena = arena};
    if (sp_guard(how, given, error))
        return given->batch;
    sp_batch_free(given->batch);
    return NULL;
}

sp_batch *sp_batch_create(sp_engine *engine, const Shardplan__V1__TransferBatch *message,
                          const sp_seat *seat, sp_error *error)
{
    return prepare(engine, prepare_list, &(preparation){.seat = seat, .message = message}, error);
}

static int prepare_packed(sp_engine *engine, bool (*how)(void *, sp_error *), preparation given,
                          sp_batch **batch)
{
    if (!engine->seat.size)
        return status_of(sp_fail(&last_error, SP_INVALID, "connect the engine first"));
    given.seat = &engine->seat;
    sp_batch *made = prepare(engine, how, &given, &last_error);
    if (made)
        *batch = made;
    return status_of(made);
}

int sp_batch_prepare(sp_engine *engine, const void *message, size_t length, sp_batch **batch)
{
    return prepare_packed(engine, prepare_list, (preparation){.packed = {message, length}}, batch);
}

int sp_batch_prepare_assignment(sp_engine *engine, const void *message, size_t length,
                                const char *const *folders, size_t count, sp_batch **batch)
{
    const preparation given = {
        .packed = {message, length}, .folders = folders, .folder_count = count};
    return prepare_packed(engine, prepare_assignment, given, batch);
}

int sp_batch_publish(sp_batch *batch)
{
    batch->published = sp_job_files_publish(&batch->files, &last_error);
    return status_of(batch->published);
}

void sp_batch_free(sp_batch *batch)
{
    if (!batch)
        return;
    sp_job_files_close(&batch->files, batch->published);
    sp_arena_destroy(batch->arena);
}

/* ---- Engines ---- */

sp_engine *sp_engine_open(sp_device_maker *make_device, int number, size_t staging_bytes,
                          sp_error *error)
{
    sp_engine *engine = malloc(sizeof *engine);
    if (!engine)
        return out_of_memory(error);
    *engine = (sp_engine){.wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                          .pause_ms = FIRST_PAUSE_MS,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .run_ended = PTHREAD_COND_INITIALIZER};
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&engine->run_unattended, &monotonic);
    pthread_condattr_destroy(&monotonic);
    STAILQ_INIT(&engine->queue);
    if (engine->wake < 0)
        sp_error_set(error, SP_EXHAUSTED, "cannot create an eventfd: %s", strerror(errno));
    else
        engine->device = number == SP_ENGINE_CPU ? sp_cpu_device_create(error)
                                                 : make_device(number, engine->wake, error);
    if (engine->device)
        engine->fabric = sp_fabric_open(error);
    if (engine->fabric)
        engine->executor = sp_executor_create(engine->fabric, engine->device,
                                              staging_bytes ? staging_bytes : DEFAULT_STAGING_BYTES,
                                              engine->wake, &engine->traffic, error);
    if (engine->executor)
        return engine;
    sp_engine_destroy(engine);
    return NULL;
}

int sp_engine_create(int device, size_t staging_bytes, sp_engine **engine)
{
    sp_engine *made = sp_engine_open(sp_cuda_device_create, device, staging_bytes, &last_error);
    if (made)
        *engine = made;
    return status_of(made);
}

void sp_engine_destroy(sp_engine *engine)
{
    if (!engine)
        return;
    if (engine->has_thread) {
        pthread_mutex_lock(&engine->lock);
        engine->closing = true;
        pthread_cond_signal(&engine->run_unattended);
        pthread_mutex_unlock(&engine->lock);
        pthread_join(engine->thread, NULL);
        if (engine->cancelled && !engine->breakage.code)
            sp_fabric_abort(engine->fabric, &(sp_error){SP_CANCELLED, "it gave up"});
    }
    if (engine->executor)
        sp_executor_destroy(engine->executor);
    if (engine->fabric)
        sp_fabric_close(engine->fabric);
    if (engine->device)
        engine->device->destroy(engine->device);
    if (engine->wake >= 0)
        close(engine->wake);
    free(engine);
}

const void *sp_engine_address(const sp_engine *engine, size_t *length)
{
    return sp_fabric_address(engine->fabric, length);
}

int sp_engine_connect(sp_engine *engine, int rank, int size, const void *const *addresses,
                      const size_t *lengths)
{
    const bool done =
        sp_fabric_connect(engine->fabric, rank, size, addresses, lengths, &last_error) &&
        start_thread(engine);
    if (done)
        engine->seat = (sp_seat){.rank = rank, .size = size};
    return status_of(done);
}

void sp_engine_cancel(sp_engine *engine)
{
    engine->cancelled = true;
    eventfd_write(engine->wake, 1);
}

int64_t sp_engine_sent_bytes(const sp_engine *engine)
{
    return engine->traffic.sent_bytes;
}

int64_t sp_engine_written_bytes(const sp_engine *engine)
{
    return engine->traffic.written_bytes;
}
