#include "tests/gpu/simulated_gpu.h"

#include "gpu/kernels/cuda_threads.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/queue.h>

enum { THREADS = 3, POLLS_PER_LAUNCH = 3 };

/* An entry of the stream. With nothing set, it is a fence. */
typedef struct launch {
    STAILQ_ENTRY(launch) link;
    const late_write *awaited;
    sp_reduce reduce;
    int box_count;
    sp_box_copy boxes[]; /* or the reduction's terms */
} launch;

typedef struct gpu {
    sp_device device;
    int wake;
    STAILQ_HEAD(, launch) stream;
    uint64_t fenced, finished, polls;
    char *staging[2]; /* the device's own, and the host's */
} gpu;

static launch *enqueue(sp_device *device, const void *table, size_t bytes)
{
    launch *entry = calloc(1, sizeof *entry + bytes);
    if (bytes)
        memcpy(entry->boxes, table, bytes);
    STAILQ_INSERT_TAIL(&((gpu *)device)->stream, entry, link);
    return entry;
}

static void run_first(gpu *self)
{
    launch *entry = STAILQ_FIRST(&self->stream);
    STAILQ_REMOVE_HEAD(&self->stream, link);
    for (uint32_t thread = 0; thread < THREADS; thread++) {
        for (int i = 0; i < entry->box_count; i++)
            sp_copy_thread(&entry->boxes[i], thread, THREADS);
        if (entry->reduce.terms)
            sp_reduce_thread(&entry->reduce, thread, THREADS);
    }
    if (entry->awaited)
        memcpy(entry->awaited->target, entry->awaited->source, entry->awaited->bytes);
    self->finished += !entry->box_count && !entry->reduce.terms && !entry->awaited;
    free(entry);
}

static void copy(sp_device *device, const sp_box_copy *boxes, int count)
{
    launch *entry = enqueue(device, boxes, (size_t)count * sizeof *boxes);
    entry->box_count = count;
    for (sp_box_copy *box = entry->boxes; box < entry->boxes + count; box++) {
        box->source = behind(box->source);
        box->target = behind(box->target);
    }
}

static void reduce(sp_device *device, const sp_reduce *job)
{
    launch *entry = enqueue(device, job->terms, (size_t)job->term_count * sizeof *job->terms);
    entry->reduce = *job;
    entry->reduce.target = behind(job->target);
    const char **terms = (const char **)entry->boxes;
    for (int term = 0; term < job->term_count; term++)
        terms[term] = behind(terms[term]);
    entry->reduce.terms = terms;
}

static char *staging(sp_device *device, size_t bytes, bool for_host)
{
    char *memory = ((gpu *)device)->staging[for_host] = malloc(bytes);
    return for_host ? memory : on_simulated_gpu(memory);
}

static bool mark(sp_device *device, void *stream, void *event, void **noted, sp_error *error)
{
    (void)device, (void)stream, (void)error;
    *noted = event;
    return true;
}

static void follow(sp_device *device, void *noted)
{
    if (noted)
        enqueue(device, NULL, 0)->awaited = noted;
}

static uint64_t fence(sp_device *device)
{
    enqueue(device, NULL, 0);
    return ++((gpu *)device)->fenced;
}

static uint64_t finished(sp_device *device)
{
    gpu *self = (gpu *)device;
    if (!STAILQ_EMPTY(&self->stream)) {
        if (++self->polls % POLLS_PER_LAUNCH == 0)
            run_first(self);
        eventfd_write(self->wake, 1);
    }
    return self->finished;
}

static bool healthy(sp_device *device, sp_error *error)
{
    (void)device, (void)error;
    return true;
}

static void drain(sp_device *device)
{
    while (!STAILQ_EMPTY(&((gpu *)device)->stream))
        run_first((gpu *)device);
}

static void destroy(sp_device *device)
{
    drain(device);
    free(((gpu *)device)->staging[0]);
    free(((gpu *)device)->staging[1]);
    free(device);
}

sp_device *simulated_gpu_create(int number, int wake, sp_error *error)
{
    (void)number, (void)error;
    gpu *self = calloc(1, sizeof *self);
    self->device = (sp_device){false,  100,   copy,     reduce,  staging, mark,
                               follow, fence, finished, healthy, drain,   destroy};
    self->wake = wake;
    STAILQ_INIT(&self->stream);
    return &self->device;
}
