#include "daemon/planner/solve/crew.h"

#include "base/arena.h"

#include <pthread.h>

typedef struct shift {
    bool (*job)(void *context, sp_error *error);
    void *context;
    pthread_t thread;
    bool threaded, done;
    sp_error error;
} shift;

static void *work(void *context)
{
    shift *own = context;
    own->done = sp_guard(own->job, own->context, &own->error);
    return NULL;
}

bool sp_crew_run(bool (*job)(void *context, sp_error *error), void *const contexts[SP_CREW_SIZE],
                 int threads, sp_error *error)
{
    shift shifts[SP_CREW_SIZE];
    for (int s = 0; s < SP_CREW_SIZE; s++) {
        shifts[s] = (shift){job, contexts[s]};
        shifts[s].threaded =
            s > 0 && s < threads && pthread_create(&shifts[s].thread, NULL, work, &shifts[s]) == 0;
    }
    for (int s = 0; s < SP_CREW_SIZE; s++)
        if (shifts[s].threaded)
            pthread_join(shifts[s].thread, NULL);
        else
            work(&shifts[s]);
    for (int s = 0; s < SP_CREW_SIZE; s++)
        if (!shifts[s].done) {
            *error = shifts[s].error;
            return false;
        }
    return true;
}
