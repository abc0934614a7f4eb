/* `shardplan calibrate`. What it measures is PyTorch, so it hands over to the Python package. */
#include "client/cli/command.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The first argument is this program's path; in a checkout the package lies beside build/. */
static const char BOOTSTRAP[] =
    "import pathlib, sys\n"
    "sys.path = [folder for folder in sys.path if folder]\n"
    "sys.path.append(str(pathlib.Path(sys.argv[1]).resolve().parents[1] / 'client/python'))\n"
    "try:\n"
    "    from shardplan.calibrate import main\n"
    "except ImportError as error:\n"
    "    sys.exit(f'shardplan: calibrate needs the Python package and PyTorch, but "
    "{sys.executable} '\n"
    "             f'says: {error}. Run `pip install .` in a checkout, or set SHARDPLAN_PYTHON')\n"
    "main(sys.argv[2:])\n";

static const sp_option calibrate_options[] = {
    {"device", "KIND", "cuda or cpu (default: cuda if there is a GPU)"},
    {"devices", "N", "processes to measure with (default: every GPU, or 2 on cpu)"},
    {"transport", "NAME", "torch (the default) or ucx"},
    {"output", "FILE", "also write the profile to this file, for --cluster", 'o'},
    {0},
};

enum { FIXED_ARGUMENTS = 4, OPTION_COUNT = sizeof calibrate_options / sizeof *calibrate_options };

static bool run_calibrate(sp_cli *cli, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    const char *python = getenv("SHARDPLAN_PYTHON");
    if (!python || !*python)
        python = "python3";
    char *program = realpath("/proc/self/exe", NULL);
    char *arguments[FIXED_ARGUMENTS + OPTION_COUNT] = {
        sp_strdup(arena, python), "-c", sp_strdup(arena, BOOTSTRAP),
        sp_strdup(arena, program ? program : "/usr/bin/shardplan")};
    free(program);

    int count = FIXED_ARGUMENTS;
    for (const sp_option *option = calibrate_options; option->name; option++)
        if (sp_cli_has(cli, option->name))
            arguments[count++] =
                sp_format(arena, "--%s=%s", option->name, sp_cli_value(cli, option->name));
    if (sp_cli_has(cli, "server"))
        setenv("SHARDPLAN_SERVER", sp_cli_value(cli, "server"), 1);
    execvp(python, arguments);
    return sp_fail(error, SP_INVALID,
                   "cannot run %s: %s. Set SHARDPLAN_PYTHON to a Python that has PyTorch", python,
                   strerror(errno));
}

const sp_command sp_calibrate_commands[] = {
    {"calibrate", "", "Measure this machine into a cluster profile", run_calibrate,
     calibrate_options},
    {0},
};
