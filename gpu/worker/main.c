/* shardplan-worker: its options and its exit status. */
#include "base/parse.h"
#include "base/utf8.h"
#include "gpu/engine/ucx.h"
#include "gpu/worker/worker.h"

#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

enum { REFUSED = 1, MISUSED = 2, UNREACHABLE = 3 };

static const char usage[] =
    "Usage: shardplan-worker --server ADDR [OPTION]...\n"
    "Carries out the transfer jobs of a shardplan daemon.\n"
    "\n"
    "  --server ADDR    the daemon, HOST:PORT or unix:PATH (default: $SHARDPLAN_SERVER)\n"
    "  --allow FOLDER   let jobs read and write under FOLDER; may be repeated\n"
    "  --group NAME     the group that jobs can ask for (default: default)\n"
    "  --staging SIZE   memory for data on its way (default: 16MiB)\n"
    "  --once           exit when the connection ends, instead of registering again\n"
    "  --help, --version\n";

typedef struct command_line {
    int count;
    char **words;
    sp_arena *arena;
    sp_worker_options options;
    const char *answer; /* to --help or --version */
} command_line;

static bool read_staging(const char *text, size_t *staging_bytes, sp_error *error)
{
    int64_t bytes;
    if (!sp_parse_bytes(text, &bytes, error))
        return sp_fail_in(error, "--staging");
    *staging_bytes = (size_t)bytes;
    return true;
}

static bool read_option(command_line *line, int letter, sp_error *error)
{
    sp_worker_options *options = &line->options;
    switch (letter) {
    case 's':
        options->server = optarg;
        return true;
    case 'g':
        options->group = sp_trimmed(line->arena, optarg);
        return true;
    case 'a':
        return sp_folders_allow(line->arena, &options->folders, optarg, error) ||
               sp_fail_in(error, "--allow");
    case 'm':
        return read_staging(optarg, &options->staging_bytes, error);
    case 'o':
        options->once = true;
        return true;
    case 'h':
        line->answer = usage;
        return true;
    case 'v':
        line->answer = "shardplan-worker " SP_VERSION "\n";
        return true;
    case ':':
        return sp_fail(error, SP_INVALID, "%s needs a value", line->words[optind - 1]);
    default:
        return optopt ? sp_fail(error, SP_INVALID, "unknown option -%c", optopt)
                      : sp_fail(error, SP_INVALID, "unknown option %s", line->words[optind - 1]);
    }
}

static bool read_command_line(void *context, sp_error *error)
{
    static const struct option known[] = {
        {"server", required_argument, NULL, 's'}, {"group", required_argument, NULL, 'g'},
        {"allow", required_argument, NULL, 'a'},  {"staging", required_argument, NULL, 'm'},
        {"once", no_argument, NULL, 'o'},         {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},      {0},
    };
    command_line *line = context;
    line->options = (sp_worker_options){.server = getenv("SHARDPLAN_SERVER"), .group = ""};
    for (int letter; (letter = getopt_long(line->count, line->words, ":h", known, NULL)) != -1;)
        if (!read_option(line, letter, error))
            return false;
    if (optind < line->count)
        return sp_fail(error, SP_INVALID, "unexpected argument '%s'", line->words[optind]);
    return line->answer || (line->options.server && *line->options.server) ||
           sp_fail(error, SP_INVALID, "give the daemon's address with --server");
}

/* A job keeps all of its files open. */
static void allow_many_files(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static int complain(const sp_error *error, int status)
{
    char text[sizeof error->message];
    sp_printable_into(text, sizeof text, error->message);
    fprintf(stderr, "shardplan-worker: %s%s\n", text, status == MISUSED ? "; see --help" : "");
    return status;
}

static int run(command_line *line)
{
    sp_error error;
    if (!sp_guard(read_command_line, line, &error))
        return complain(&error, MISUSED);
    if (line->answer) {
        fputs(line->answer, stdout);
        return 0;
    }
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    allow_many_files();
    /* The daemon's own workers go on without UCX: their job then fails with the cause. */
    if (!sp_ucx_load(&error) && !line->options.once)
        return complain(&error, REFUSED);
    if (sp_worker_serve(&line->options, &error))
        return 0;
    return complain(&error, error.code == SP_UNAVAILABLE ? UNREACHABLE : REFUSED);
}

int main(int count, char **words)
{
    command_line line = {count, words, sp_arena_create(0)};
    if (!line.arena)
        return complain(&(sp_error){SP_EXHAUSTED, "out of memory"}, REFUSED);
    const int status = run(&line);
    sp_arena_destroy(line.arena);
    return status;
}
