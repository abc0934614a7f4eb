/* A thread waits in gRPC's completion queue and hands each completion to the loop. gRPC's callback
 * queue would spare the thread, but before 1.52 it serves no requests. */
#include "proto/core.h"

#include <pthread.h>
#include <stdlib.h>

struct sp_pump {
    grpc_completion_queue *queue;
    pthread_t thread;
    uv_async_t wake;
    int holds;
    bool closing;

    pthread_mutex_t lock;
    sp_completion *first, **last;
};

static void *wait_for_completions(void *context)
{
    sp_pump *pump = context;
    for (;;) {
        const grpc_event event =
            grpc_completion_queue_next(pump->queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
        if (event.type == GRPC_QUEUE_SHUTDOWN)
            return NULL;
        if (event.type != GRPC_OP_COMPLETE)
            continue;
        sp_completion *completion = event.tag;
        (void)atomic_load(&completion->started);
        pthread_mutex_lock(&pump->lock);
        completion->succeeded = event.success;
        completion->next = NULL;
        *pump->last = completion;
        pump->last = &completion->next;
        pthread_mutex_unlock(&pump->lock);
        uv_async_send(&pump->wake);
    }
}

static void free_pump(uv_handle_t *wake)
{
    sp_pump *pump = wake->data;
    grpc_completion_queue_destroy(pump->queue);
    pthread_mutex_destroy(&pump->lock);
    free(pump);
}

static void run_completions(uv_async_t *wake)
{
    sp_pump *pump = wake->data;
    pthread_mutex_lock(&pump->lock);
    sp_completion *ready = pump->first;
    pump->first = NULL;
    pump->last = &pump->first;
    pthread_mutex_unlock(&pump->lock);

    for (sp_completion *next; ready; ready = next) {
        next = ready->next;
        ready->done(ready);
    }
    if (pump->closing && !pump->holds) {
        grpc_completion_queue_shutdown(pump->queue);
        pthread_join(pump->thread, NULL);
        uv_close((uv_handle_t *)&pump->wake, free_pump);
    }
}

sp_pump *sp_pump_create(uv_loop_t *loop, sp_error *error)
{
    sp_pump *pump = calloc(1, sizeof *pump);
    if (!pump || uv_async_init(loop, &pump->wake, run_completions) != 0) {
        free(pump);
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
        return NULL;
    }
    sp_core_start();
    pump->wake.data = pump;
    pump->last = &pump->first;
    pump->queue = grpc_completion_queue_create_for_next(NULL);
    pthread_mutex_init(&pump->lock, NULL);
    if (pthread_create(&pump->thread, NULL, wait_for_completions, pump) != 0) {
        uv_close((uv_handle_t *)&pump->wake, free_pump);
        sp_error_set(error, SP_EXHAUSTED, "cannot start a thread");
        return NULL;
    }
    return pump;
}

void sp_pump_close(sp_pump *pump)
{
    pump->closing = true;
    uv_async_send(&pump->wake);
}

grpc_completion_queue *sp_pump_queue(const sp_pump *pump)
{
    return pump->queue;
}

uv_loop_t *sp_pump_loop(const sp_pump *pump)
{
    return pump->wake.loop;
}

void sp_pump_hold(sp_pump *pump)
{
    pump->holds++;
}

void sp_pump_release(sp_pump *pump)
{
    if (--pump->holds == 0 && pump->closing)
        uv_async_send(&pump->wake);
}
