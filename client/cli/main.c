#include "client/cli/cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_REFUSED = 1, EXIT_USAGE = 2, EXIT_UNREACHABLE = 3 };

static bool run(void *context, sp_error *error)
{
    sp_cli *cli = context;
    if (!sp_cli_parse(cli, error) || (cli->command && !cli->command->run(cli, error)))
        return false;
    if (cli->json)
        fputs(sp_json_text(cli->json), stdout);
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           sp_fail(error, SP_INVALID, "cannot write the output: %s", strerror(errno));
}

static int report(const sp_cli *cli, const sp_error *error)
{
    char text[4 * sizeof error->message];
    sp_printable_into(text, sizeof text, error->message);
    fflush(stdout);
    fprintf(stderr, "shardplan: %s\n", text);
    if (!cli->misused)
        return error->code == SP_UNAVAILABLE ? EXIT_UNREACHABLE : EXIT_REFUSED;
    if (cli->command)
        fprintf(stderr, "usage: %s\nTry 'shardplan %s --help'.\n",
                sp_usage_line(cli->arena, cli->command), cli->command->name);
    else
        fputs("Try 'shardplan --help'.\n", stderr);
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    (void)argc;
    static sp_cli cli; /* it lasts, with its arena and channel, until the process ends */
    cli = (sp_cli){sp_arena_create(0), argv + 1};
    sp_error error = {SP_EXHAUSTED, "out of memory"};
    return cli.arena && sp_guard(run, &cli, &error) ? EXIT_SUCCESS : report(&cli, &error);
}
