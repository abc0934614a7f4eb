/* What the files of the CLI's frame share. Areas see only command.h. */
#pragma once

#include "client/cli/command.h"

#include <stdarg.h>
#include <stdio.h>

typedef struct sp_given_option {
    const sp_option *option;
    char *value;
} sp_given_option;

struct sp_cli {
    sp_arena *arena;
    char **words; /* the command line */
    const sp_command *command;
    SP_LIST(char *) arguments;
    SP_LIST(sp_given_option) options;
    bool misused;
    sp_json *json;
    sp_channel *channel;
    bool channel_is_private;
};

/* cli.c. Formats text, and makes it safe for a terminal. Only the format can break a line. */
const char *sp_cli_escaped(sp_cli *cli, const char *format, va_list args);

/* commands.c. Both give NULL past the last one. */
const sp_command *sp_command_at(int index);
/* A command's own options, then its shared ones, then those of every command. */
const sp_option *sp_option_at(const sp_command *command, int index);

/* arguments.c. Leaves `command` NULL if only help or the version is asked for. */
bool sp_cli_parse(sp_cli *cli, sp_error *error);

/* help.c. `group` is NULL, or a first word such as "cache". */
void sp_print_overview(const char *group);
void sp_print_help(sp_arena *arena, const sp_command *command);
const char *sp_usage_line(sp_arena *arena, const sp_command *command);

extern const sp_command sp_help_commands[], sp_status_commands[], sp_cache_commands[];
