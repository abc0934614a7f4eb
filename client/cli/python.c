#include "client/cli/python.h"

#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { REFUSED_STATUS = 2, FIXED_WORDS = 6 };

/* In a checkout the package lies beside build/. */
static const char BOOTSTRAP[] =
    "import sys\n"
    "sys.path = [folder for folder in sys.path if folder]\n"
    "import importlib, pathlib\n"
    "program, module, purpose, *arguments = sys.argv[1:]\n"
    "sys.path.append(str(pathlib.Path(program).parents[1] / 'client/python'))\n"
    "try:\n"
    "    main = importlib.import_module(f'shardplan.{module}').main\n"
    "except ImportError as error:\n"
    "    sys.exit(f'shardplan: {purpose} needs the Python package and PyTorch, but "
    "{sys.executable} '\n"
    "             f'says: {error}. Run `pip install .` in a checkout, or set SHARDPLAN_PYTHON')\n"
    "main(arguments)\n";

static char **command_line(sp_arena *arena, const sp_python_call *call)
{
    const char *python = getenv("SHARDPLAN_PYTHON");
    const char *program = realpath("/proc/self/exe", SP_NEW(arena, char, PATH_MAX));
    const char *fixed[FIXED_WORDS] = {
        python && *python ? python : "python3",   "-c",         BOOTSTRAP,
        program ? program : "/usr/bin/shardplan", call->module, call->purpose};
    char **words = SP_NEW(arena, char *, FIXED_WORDS + call->arguments.count + 1);
    for (int i = 0; i < FIXED_WORDS; i++)
        words[i] = sp_strdup(arena, fixed[i]);
    for (int i = 0; i < call->arguments.count; i++)
        words[FIXED_WORDS + i] = call->arguments.items[i];
    return words;
}

static bool cannot_run(const char *python, int number, sp_error *error)
{
    return sp_fail(error, SP_INVALID,
                   "cannot run %s: %s. Set SHARDPLAN_PYTHON to a Python that has PyTorch", python,
                   strerror(number));
}

bool sp_python_exec(sp_arena *arena, const sp_python_call *call, sp_error *error)
{
    char **words = command_line(arena, call);
    execvp(words[0], words);
    return cannot_run(words[0], errno, error);
}

/* 0, or an error's number. */
static int spawn_writing_to(int file, char **words, pid_t *child)
{
    posix_spawn_file_actions_t actions;
    int failure = posix_spawn_file_actions_init(&actions);
    if (failure)
        return failure;
    failure = posix_spawn_file_actions_adddup2(&actions, file, STDOUT_FILENO);
    if (!failure)
        failure = posix_spawnp(child, words[0], &actions, NULL, words, environ);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

static void read_to_end(int file, sp_text *text)
{
    char piece[1 << 16];
    for (ssize_t length; (length = read(file, piece, sizeof piece));)
        if (length > 0)
            sp_text_append(text, piece, (size_t)length);
        else if (errno != EINTR)
            return;
}

bool sp_python_read(sp_arena *arena, const sp_python_call *call, sp_bytes *output, sp_error *error)
{
    char **words = command_line(arena, call);
    int ends[2], status = 0;
    if (pipe2(ends, O_CLOEXEC) != 0)
        return cannot_run(words[0], errno, error);
    pid_t child;
    const int failure = spawn_writing_to(ends[1], words, &child);
    close(ends[1]);
    sp_text text = {arena};
    read_to_end(ends[0], &text);
    close(ends[0]);
    if (failure)
        return cannot_run(words[0], failure, error);
    while (waitpid(child, &status, 0) < 0)
        if (errno != EINTR)
            return cannot_run(words[0], errno, error);
    if (WIFSIGNALED(status))
        return sp_fail(error, SP_ABORTED, "%s ended: %s", words[0], strsignal(WTERMSIG(status)));
    if (WEXITSTATUS(status) == REFUSED_STATUS && text.length)
        return sp_fail(error, SP_INVALID, "%s", sp_text_string(&text));
    if (WEXITSTATUS(status) || !text.length)
        return sp_fail(
            error, SP_ABORTED,
            "%s gave no answer (exit status %d). SHARDPLAN_PYTHON names the Python to use",
            words[0], WEXITSTATUS(status));
    *output = (sp_bytes){text.bytes, text.length};
    return true;
}
