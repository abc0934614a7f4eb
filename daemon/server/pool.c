#include "daemon/server/pool.h"

#include <stdlib.h>

enum { STACK_BYTES = 16 << 20 };

struct sp_pool {
    sp_mailbox *mailbox;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    sp_chain queue;
    sp_pool_load load;
    bool stopping;
    pthread_t threads[];
};

static void deliver(uv_async_t *wake)
{
    sp_mailbox *mailbox = wake->data;
    /* Only what is here now, so that a chatty thread cannot hold the loop. */
    sp_chain arrived = {0};
    pthread_mutex_lock(&mailbox->lock);
    for (sp_chain *link; (link = sp_chain_take(&mailbox->tasks));)
        sp_chain_append(&arrived, link);
    pthread_mutex_unlock(&mailbox->lock);
    for (sp_chain *link; (link = sp_chain_take(&arrived));) {
        sp_task *task = SP_MEMBER(link, sp_task, link);
        task->done(task);
    }
}

void sp_mailbox_open(sp_mailbox *mailbox, uv_loop_t *loop)
{
    *mailbox = (sp_mailbox){.lock = PTHREAD_MUTEX_INITIALIZER};
    uv_async_init(loop, &mailbox->wake, deliver);
    mailbox->wake.data = mailbox;
}

void sp_mailbox_post(sp_mailbox *mailbox, sp_task *task)
{
    pthread_mutex_lock(&mailbox->lock);
    sp_chain_append(&mailbox->tasks, &task->link);
    pthread_mutex_unlock(&mailbox->lock);
    uv_async_send(&mailbox->wake);
}

void sp_mailbox_close(sp_mailbox *mailbox)
{
    uv_close((uv_handle_t *)&mailbox->wake, NULL);
}

static void *work(void *context)
{
    sp_pool *pool = context;
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        sp_chain *link = sp_chain_take(&pool->queue);
        if (!link) {
            pthread_cond_wait(&pool->changed, &pool->lock);
            continue;
        }
        sp_task *task = SP_MEMBER(link, sp_task, link);
        task->queued = false;
        pool->load.queued--;
        pool->load.running++;
        pthread_mutex_unlock(&pool->lock);
        task->run(task);
        /* Counted out first: whoever has the answer finds the thread free. */
        pthread_mutex_lock(&pool->lock);
        pool->load.running--;
        pthread_mutex_unlock(&pool->lock);
        sp_mailbox_post(pool->mailbox, task);
        pthread_mutex_lock(&pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

sp_pool *sp_pool_create(sp_mailbox *mailbox, int threads, const char *name, sp_error *error)
{
    sp_pool *pool = calloc(1, sizeof *pool + (size_t)threads * sizeof *pool->threads);
    if (!pool) {
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
        return NULL;
    }
    pool->mailbox = mailbox;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->changed, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int *started = &pool->load.threads;
    while (*started < threads &&
           pthread_create(&pool->threads[*started], &attributes, work, pool) == 0)
        pthread_setname_np(pool->threads[(*started)++], name);
    pthread_attr_destroy(&attributes);
    if (*started == threads)
        return pool;
    sp_pool_destroy(pool);
    sp_error_set(error, SP_EXHAUSTED, "cannot start %d threads", threads);
    return NULL;
}

void sp_pool_destroy(sp_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->load.threads; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void sp_pool_submit(sp_pool *pool, sp_task *task)
{
    pthread_mutex_lock(&pool->lock);
    sp_chain_append(&pool->queue, &task->link);
    task->queued = true;
    pool->load.queued++;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&pool->changed);
}

bool sp_pool_withdraw(sp_pool *pool, sp_task *task)
{
    pthread_mutex_lock(&pool->lock);
    const bool withdrawn = task->queued;
    if (withdrawn) {
        sp_chain_remove(&task->link);
        task->queued = false;
        pool->load.queued--;
    }
    pthread_mutex_unlock(&pool->lock);
    return withdrawn;
}

sp_pool_load sp_pool_load_of(sp_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    const sp_pool_load load = pool->load;
    pthread_mutex_unlock(&pool->lock);
    return load;
}
