/* A launcher for one host: plans once, then starts the ranks, which need no daemon.
 *
 *     cc launcher.c $(pkg-config --cflags --libs shardplan) -o launcher
 *     ./launcher model.pt2 4 plan.json python train.py
 *
 * A rank gets torchrun's variables, and PLAN_FILE for `shardplan.parallelize(..., plan=)`. */
#include <shardplan.h>

#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

extern char **environ;

enum { MOST_RANKS = 64 };

static bool write_text(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    bool written = file && fputs(text, file) >= 0;
    if (file && fclose(file) != 0)
        written = false;
    if (!written)
        perror(path);
    return written;
}

static bool save_plan(const char *graph, int ranks, const char *path)
{
    char request[32];
    snprintf(request, sizeof request, "{\"mesh\": [%d]}", ranks);
    shardplan_error error;
    shardplan_client *client = shardplan_connect(NULL, &error);
    shardplan_plan *plan = client ? shardplan_make_plan(client, graph, request, &error) : NULL;
    char *json = plan ? shardplan_plan_json(plan, &error) : NULL;
    if (!json)
        fprintf(stderr, "launcher: %s\n", error.message);
    const bool saved = json && write_text(path, json);
    free(json);
    shardplan_plan_free(plan);
    shardplan_disconnect(client);
    return saved;
}

static void set_number(const char *name, int value)
{
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, 1);
}

/* Returns how many were started. */
static int start_ranks(int ranks, char **command, pid_t *processes)
{
    setenv("MASTER_ADDR", "127.0.0.1", 0);
    setenv("MASTER_PORT", "29500", 0);
    set_number("WORLD_SIZE", ranks);
    for (int rank = 0; rank < ranks; rank++) {
        set_number("RANK", rank);
        set_number("LOCAL_RANK", rank);
        const int failure = posix_spawnp(&processes[rank], *command, NULL, NULL, command, environ);
        if (failure) {
            fprintf(stderr, "launcher: %s: %s\n", *command, strerror(failure));
            return rank;
        }
    }
    return ranks;
}

/* When one rank fails the others would wait for it, so they are ended. */
static bool wait_for_ranks(pid_t *processes, int count, bool succeeding)
{
    for (int running = count; running > 0;) {
        for (int rank = 0; rank < count && !succeeding; rank++)
            if (processes[rank])
                kill(processes[rank], SIGTERM);
        int status = 0;
        const pid_t ended = wait(&status);
        if (ended < 0)
            return false;
        for (int rank = 0; rank < count; rank++) {
            if (processes[rank] != ended)
                continue;
            processes[rank] = 0;
            running--;
            succeeding = succeeding && status == 0;
        }
    }
    return succeeding;
}

int main(int count, char **words)
{
    char *rest = NULL;
    const long ranks = count >= 5 ? strtol(words[2], &rest, 10) : 0;
    if (ranks < 1 || ranks > MOST_RANKS || *rest) {
        fprintf(stderr, "usage: launcher GRAPH RANKS PLAN COMMAND...  (1 to %d ranks)\n",
                MOST_RANKS);
        return 2;
    }
    if (!save_plan(words[1], (int)ranks, words[3]))
        return 1;
    setenv("PLAN_FILE", words[3], 1);
    pid_t processes[MOST_RANKS];
    const int started = start_ranks((int)ranks, words + 4, processes);
    return wait_for_ranks(processes, started, started == ranks) ? 0 : 1;
}
