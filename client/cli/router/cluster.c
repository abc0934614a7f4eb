#include "client/cli/router/cluster.h"

#include "base/checked.h"

#include <string.h>
#include <unistd.h>

const sp_option sp_cluster_options[] = {
    {"cluster", "FILE",
     "h100 (the default), h200, b200, a100, a100-40gb, l40s, mi300x, cpu or a file"},
    {0},
};

/* A built-in name wins over a file of that name. Other words go to the daemon, which lists the
 * names that it knows. */
static bool names_a_file(const char *value)
{
    static const char *const BUILTIN[] = {"h100",      "h200", "b200",   "a100",
                                          "a100-40gb", "l40s", "mi300x", "cpu"};
    for (int index = 0; index < SP_COUNT_OF(BUILTIN); index++)
        if (strcasecmp(value, BUILTIN[index]) == 0)
            return false;
    return strpbrk(value, "/.") || strcmp(value, "-") == 0 || access(value, F_OK) == 0;
}

bool sp_cli_cluster(const sp_cli *cli, Shardplan__V1__Cluster **cluster, sp_error *error)
{
    const char *value = sp_cli_value(cli, "cluster");
    if (!value)
        return true;
    sp_arena *arena = sp_cli_arena(cli);
    const char *name = sp_trimmed(arena, value);
    if (!*name)
        return sp_fail(error, SP_INVALID, "--cluster is empty; give a profile's name or a file");
    if (names_a_file(name)) {
        *cluster = sp_message_from_file(arena, &shardplan__v1__cluster__descriptor, value, error);
        if (!*cluster)
            return false;
        name = (*cluster)->profile;
    } else {
        *cluster = sp_message_new(arena, &shardplan__v1__cluster__descriptor);
    }
    (*cluster)->profile = (char *)sp_printable(arena, sp_trimmed(arena, name));
    return true;
}
