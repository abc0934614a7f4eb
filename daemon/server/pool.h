/* Threads that run tasks off the loop, and the mailbox that brings them back. */
#pragma once

#include "base/error.h"
#include "daemon/server/chain.h"

#include <pthread.h>
#include <uv.h>

typedef struct sp_task {
    void (*run)(struct sp_task *task);  /* on a pool's thread */
    void (*done)(struct sp_task *task); /* then on the loop */
    sp_chain link;
    bool queued; /* guarded by the pool's lock */
} sp_task;

typedef struct sp_mailbox {
    uv_async_t wake;
    pthread_mutex_t lock;
    sp_chain tasks;
} sp_mailbox;

void sp_mailbox_open(sp_mailbox *mailbox, uv_loop_t *loop);
/* From any thread: `done` runs on the loop, in the order of posting. */
void sp_mailbox_post(sp_mailbox *mailbox, sp_task *task);
void sp_mailbox_close(sp_mailbox *mailbox);

typedef struct sp_pool sp_pool;

sp_pool *sp_pool_create(sp_mailbox *mailbox, int threads, const char *name, sp_error *error);
/* Waits for the tasks that run. None may be queued. */
void sp_pool_destroy(sp_pool *pool);
void sp_pool_submit(sp_pool *pool, sp_task *task);
/* True if the task had not started, and now never will. */
bool sp_pool_withdraw(sp_pool *pool, sp_task *task);

typedef struct sp_pool_load {
    int threads, running, queued;
} sp_pool_load;

sp_pool_load sp_pool_load_of(sp_pool *pool);
