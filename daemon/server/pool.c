#include "daemon/server/pool.h"

#include <math.h>
#include <stdlib.h>

enum { STACK_BYTES = 16 << 20 };
/* A task yields to those that arrive within this many times its length, up to a limit. */
static const double YIELD_FACTOR = 100, LONGEST_YIELD_SECONDS = 30, UNKNOWN_SECONDS = 1;

typedef struct pool_thread {
    sp_pool *pool;
    double express_seconds; /* 0 for one that takes any task */
    pthread_t id;
} pool_thread;

struct sp_pool {
    sp_mailbox *mailbox;
    sp_pool_options options;
    pthread_mutex_t lock;
    pthread_cond_t changed, crowded; /* for the general threads, and for the express ones */
    sp_chain queue;
    sp_pool_load load;
    int idle; /* of the general threads */
    bool stopping, was_paused;
    int started;
    pool_thread threads[];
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

static sp_task *next_task(sp_pool *pool, const pool_thread *self)
{
    if (!pool->load.queued || (self->express_seconds > 0 && pool->load.queued <= pool->idle))
        return NULL;
    SP_FOR_EACH (link, &pool->queue) {
        sp_task *task = SP_MEMBER(link, sp_task, link);
        if (self->express_seconds > 0 &&
            (task->seconds == 0 || task->seconds > self->express_seconds))
            continue;
        if (!pool->options.must_wait || !pool->options.must_wait(pool->options.context, task))
            return task;
        pool->was_paused = true;
    }
    return NULL;
}

static void *work(void *context)
{
    const pool_thread *self = context;
    sp_pool *pool = self->pool;
    const bool is_general = self->express_seconds == 0;
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        sp_task *task = next_task(pool, self);
        if (!task) {
            pthread_cond_wait(is_general ? &pool->changed : &pool->crowded, &pool->lock);
            continue;
        }
        sp_chain_remove(&task->link);
        task->queued = false;
        pool->load.queued--;
        pool->load.running++;
        pool->idle -= is_general;
        pthread_mutex_unlock(&pool->lock);
        task->run(task);
        /* Counted out first: whoever has the answer finds the thread free. */
        pthread_mutex_lock(&pool->lock);
        pool->load.running--;
        pool->idle += is_general;
        pthread_mutex_unlock(&pool->lock);
        sp_mailbox_post(pool->mailbox, task);
        pthread_mutex_lock(&pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static bool start_threads(sp_pool *pool)
{
    const sp_pool_options *options = &pool->options;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    bool started = true;
    for (int i = 0; started && i < options->threads + SP_MAX_EXPRESS_THREADS; i++) {
        const double express =
            i < options->threads ? 0 : options->express_seconds[i - options->threads];
        if (i >= options->threads && express == 0)
            continue;
        pool_thread *next = &pool->threads[pool->started];
        *next = (pool_thread){pool, express};
        if ((started = pthread_create(&next->id, &attributes, work, next) == 0))
            pthread_setname_np(pool->threads[pool->started++].id, options->name);
    }
    pthread_attr_destroy(&attributes);
    return started;
}

sp_pool *sp_pool_create(sp_mailbox *mailbox, const sp_pool_options *options, sp_error *error)
{
    const size_t most_threads = (size_t)options->threads + SP_MAX_EXPRESS_THREADS;
    sp_pool *pool = calloc(1, sizeof *pool + most_threads * sizeof *pool->threads);
    if (!pool) {
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
        return NULL;
    }
    pool->mailbox = mailbox;
    pool->options = *options;
    pool->idle = pool->load.threads = options->threads;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->changed, NULL);
    pthread_cond_init(&pool->crowded, NULL);
    if (start_threads(pool))
        return pool;
    sp_pool_destroy(pool);
    sp_error_set(error, SP_EXHAUSTED, "cannot start %d threads", options->threads);
    return NULL;
}

static void wake_all(sp_pool *pool)
{
    pthread_cond_broadcast(&pool->changed);
    pthread_cond_broadcast(&pool->crowded);
}

void sp_pool_destroy(sp_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    wake_all(pool);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->started; i++)
        pthread_join(pool->threads[i].id, NULL);
    pthread_cond_destroy(&pool->changed);
    pthread_cond_destroy(&pool->crowded);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

static double turn_of(const sp_chain *link)
{
    const sp_task *task = SP_MEMBER(link, sp_task, link);
    const double seconds = task->seconds > 0 ? task->seconds : UNKNOWN_SECONDS;
    return task->arrived + fmin(YIELD_FACTOR * seconds, LONGEST_YIELD_SECONDS);
}

void sp_pool_submit(sp_pool *pool, sp_task *task)
{
    const double turn = turn_of(&task->link);
    pthread_mutex_lock(&pool->lock);
    sp_chain *behind = &pool->queue;
    for (int left = pool->load.queued; left && turn_of(behind->previous) > turn; left--)
        behind = behind->previous;
    sp_chain_append(behind, &task->link); /* in a ring, that is just before it */
    task->queued = true;
    const bool crowded = ++pool->load.queued > pool->idle;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&pool->changed);
    if (crowded)
        pthread_cond_broadcast(&pool->crowded);
}

void sp_pool_resume(sp_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    if (pool->was_paused)
        wake_all(pool);
    pool->was_paused = false;
    pthread_mutex_unlock(&pool->lock);
}

bool sp_pool_is_queued(sp_pool *pool, const sp_task *task)
{
    pthread_mutex_lock(&pool->lock);
    const bool queued = task->queued;
    pthread_mutex_unlock(&pool->lock);
    return queued;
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
