/* Threads that run tasks off the loop, and the mailbox that brings them back. */
#pragma once

#include "base/error.h"
#include "daemon/server/chain.h"

#include <pthread.h>
#include <uv.h>

typedef struct sp_task {
    void (*run)(struct sp_task *task);  /* on a pool's thread */
    void (*done)(struct sp_task *task); /* then on the loop */
    double arrived;                     /* on sp_now's clock */
    double seconds;                     /* a guess at its length; 0 if there is none */
    bool is_modest;                     /* for `must_wait`: its caller asks for little else */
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

enum { SP_MAX_EXPRESS_THREADS = 3 };

/* Tasks start in the order of their arrival, but a long one lets short ones go first for a while.
 */
typedef struct sp_pool_options {
    const char *name;
    int threads;
    /* For each that is not 0, one more thread. While the others are busy, it runs tasks of at most
     * so many seconds. */
    double express_seconds[SP_MAX_EXPRESS_THREADS];
    /* A task waits while this returns true for it. Call sp_pool_resume after that. May be NULL. */
    bool (*must_wait)(const void *context, const sp_task *task);
    const void *context;
} sp_pool_options;

sp_pool *sp_pool_create(sp_mailbox *mailbox, const sp_pool_options *options, sp_error *error);
/* Waits for the tasks that run. None may be queued. */
void sp_pool_destroy(sp_pool *pool);
void sp_pool_submit(sp_pool *pool, sp_task *task);
/* True if the task had not started, and now never will. */
bool sp_pool_withdraw(sp_pool *pool, sp_task *task);
bool sp_pool_is_queued(sp_pool *pool, const sp_task *task);
void sp_pool_resume(sp_pool *pool);

typedef struct sp_pool_load {
    int threads; /* without the express ones */
    int running, queued;
} sp_pool_load;

sp_pool_load sp_pool_load_of(sp_pool *pool);
