#include "daemon/planner/solve/crew.h"

#include <pthread.h>

typedef struct second_job {
    sp_crew_job *job;
    void *context;
    bool done;
    sp_error error;
} second_job;

static void *run_beside(void *context)
{
    second_job *second = context;
    second->done = second->job(second->context, true, &second->error);
    return NULL;
}

bool sp_crew_run(sp_crew_job *job, void *const contexts[SP_CREW_SIZE], int threads, sp_error *error)
{
    second_job second = {job, contexts[1]};
    pthread_t thread;
    if (threads < 2 || pthread_create(&thread, NULL, run_beside, &second) != 0)
        return job(contexts[0], false, error) && job(contexts[1], false, error);
    const bool done = job(contexts[0], true, error);
    pthread_join(thread, NULL);
    if (done && !second.done)
        *error = second.error;
    return done && second.done;
}
