#include "tests/gpu/crew.h"

#include "tests/gpu/simulated_gpu.h"
#include "tests/support/test.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { HANG_SECONDS = 120 };

/* In memory that all share. */
struct crew_board {
    pthread_barrier_t barrier;
    char addresses[MOST_MEMBERS][4096];
    size_t lengths[MOST_MEMBERS];
    char failures[MOST_MEMBERS][2048];
};

/* UCX 1.13 leaks a few bytes when it cannot attach to the memory of a peer that has gone. */
// NOLINTBEGIN(clang-diagnostic-reserved-identifier): LeakSanitizer's hook
const char *__lsan_default_suppressions(void);
const char *__lsan_default_suppressions(void)
{
    return "leak:libuct.so";
}
// NOLINTEND(clang-diagnostic-reserved-identifier)

void meet(const member *self)
{
    pthread_barrier_wait(&self->board->barrier);
}

void member_fail(const member *self, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(self->board->failures[self->rank], sizeof *self->board->failures, format, arguments);
    va_end(arguments);
    _exit(1);
}

static void connect_member(member *self, const crew *plan)
{
    sp_error error;
    self->engine = sp_engine_open(simulated_gpu_create, plan->simulated_gpu ? 0 : SP_ENGINE_CPU,
                                  plan->staging_bytes, &error);
    if (!self->engine)
        member_fail(self, "%s", error.message);
    crew_board *board = self->board;
    const void *own = sp_engine_address(self->engine, &board->lengths[self->rank]);
    EXPECT(self, board->lengths[self->rank] <= sizeof *board->addresses);
    memcpy(board->addresses[self->rank], own, board->lengths[self->rank]);
    meet(self);
    const void *addresses[MOST_MEMBERS];
    for (int rank = 0; rank < self->size; rank++)
        addresses[rank] = board->addresses[rank];
    EXPECT(self,
           !sp_engine_connect(self->engine, self->rank, self->size, addresses, board->lengths));
}

static _Noreturn void live(member self, const crew *plan)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGSEGV, SIG_DFL); /* cmocka's handler */
    alarm(HANG_SECONDS);
    setenv("UCX_TLS", plan->transports, 1);
    setenv("UCX_NET_DEVICES", "lo", 1);
    self.arena = sp_arena_create(0);
    connect_member(&self, plan);
    meet(&self);
    plan->body(&self);
    sp_engine_destroy(self.engine);
    sp_arena_destroy(self.arena);
    exit(0);
}

/* Returns the rank that failed, or -1. Those that have ended are set to 0 in `pids`. */
static int await_survivors(const crew *plan, pid_t *pids, int *status)
{
    const int survivors = plan->size - plan->victims;
    for (int ended = 0; ended < survivors;) {
        const pid_t pid = wait(status);
        int rank = 0;
        while (pids[rank] != pid)
            rank++;
        pids[rank] = 0;
        if (rank < survivors ? *status != 0 : !WIFSIGNALED(*status))
            return rank;
        ended += rank < survivors;
        for (int other = 0; rank >= survivors && other < survivors; other++)
            if (pids[other])
                kill(pids[other], SIGCONT);
    }
    return -1;
}

void run_crew(const crew *plan)
{
    crew_board *board =
        mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(board != MAP_FAILED);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->barrier, &shared, (unsigned)plan->size);
    fflush(NULL);
    pid_t pids[MOST_MEMBERS] = {0};
    for (int rank = 0; rank < plan->size; rank++) {
        if ((pids[rank] = fork()) == 0)
            live((member){rank, plan->size, .context = plan->context, .board = board,
                          .simulated_gpu = plan->simulated_gpu},
                 plan);
        assert_true(pids[rank] > 0);
    }
    int status = 0;
    const int failed = await_survivors(plan, pids, &status);
    for (int rank = 0; rank < plan->size; rank++)
        if (pids[rank] && kill(pids[rank], SIGKILL) == 0)
            waitpid(pids[rank], NULL, 0);
    if (failed >= 0)
        FAIL_TEST("rank %d of %d over %s ended with status 0x%x: %s", failed, plan->size,
                  plan->transports, status, board->failures[failed]);
    munmap(board, sizeof *board);
}
