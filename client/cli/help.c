/* Help, the manual and shell completion, all made from the commands' tables. */
#include "base/checked.h"
#include "base/suggest.h"
#include "base/text.h"
#include "client/cli/cli.h"

#include <string.h>
#include <strings.h>

#define SUMMARY "plan how to shard a PyTorch model over a device mesh"

static const char *arguments_of(const sp_command *command)
{
    return command->arguments ? command->arguments : "";
}

void sp_print_overview(const char *group)
{
    if (!group)
        puts("shardplan: " SUMMARY "\n");
    printf("usage: shardplan %s%sCOMMAND [ARGUMENT]... [OPTION]...\n\n", group ? group : "",
           group ? " " : "");
    const sp_command *command;
    for (int i = 0; (command = sp_command_at(i)); i++)
        if (!group || strncasecmp(command->name, group, strlen(group)) == 0)
            printf("  %-14s%s\n", command->name, command->summary);
    puts("\n'shardplan COMMAND --help' shows a command's options.");
}

const char *sp_usage_line(sp_arena *arena, const sp_command *command)
{
    sp_text line = {arena};
    sp_text_printf(&line, "shardplan %s%s%s", command->name, *arguments_of(command) ? " " : "",
                   arguments_of(command));
    const sp_option *option;
    for (int i = 0; (option = sp_option_at(command, i)); i++)
        if (option->required)
            sp_text_printf(&line, " --%s %s", option->name, option->value);
    sp_text_puts(&line, " [OPTION]...");
    return sp_text_string(&line);
}

/* "-o, --output FILE" */
static const char *spelling_of(sp_arena *arena, const sp_option *option)
{
    return sp_format(arena, "%s--%s%s%s%s",
                     option->letter ? sp_format(arena, "-%c, ", option->letter) : "", option->name,
                     option->value ? " " : "", option->value ? option->value : "",
                     option->repeated ? "..." : "");
}

void sp_print_help(sp_arena *arena, const sp_command *command)
{
    printf("%s\n\nusage: %s\n\n", command->summary, sp_usage_line(arena, command));
    const sp_option *option;
    int width = 0;
    for (int i = 0; (option = sp_option_at(command, i)); i++)
        width = (int)sp_max(width, (int64_t)strlen(spelling_of(arena, option)));
    for (int i = 0; (option = sp_option_at(command, i)); i++)
        printf("  %-*s  %s\n", width, spelling_of(arena, option), option->help);
}

static const sp_command no_command;

static bool is_common(const sp_option *option)
{
    const sp_option *common;
    for (int i = 0; (common = sp_option_at(&no_command, i)); i++)
        if (common == option)
            return true;
    return false;
}

static void print_roff(const char *request, const char *text)
{
    printf("%s\\&", request);
    for (; *text; text++)
        printf(*text == '\\'   ? "\\e"
               : *text == '-'  ? "\\-"
               : *text == '\'' ? "\\(aq"
                               : "%c",
               *text);
    putchar('\n');
}

static void print_roff_options(sp_arena *arena, const sp_command *command)
{
    const sp_option *option;
    for (int i = 0; (option = sp_option_at(command, i)); i++)
        if (command == &no_command || !is_common(option)) {
            print_roff(".TP\n.B ", spelling_of(arena, option));
            print_roff("", option->help);
        }
}

static void print_man_page(sp_arena *arena)
{
    puts(".TH SHARDPLAN 1 \"\" \"shardplan " SP_VERSION "\"\n.SH NAME\nshardplan \\- " SUMMARY
         "\n.SH SYNOPSIS\n.B shardplan\nCOMMAND [ARGUMENT]... [OPTION]...\n.SH OPTIONS\n"
         "Every command takes these:");
    print_roff_options(arena, &no_command);
    puts(".SH COMMANDS");
    const sp_command *command;
    for (int i = 0; (command = sp_command_at(i)); i++) {
        print_roff(".SS ", sp_usage_line(arena, command));
        print_roff("", sp_format(arena, "%s.", command->summary));
        print_roff_options(arena, command);
    }
    puts(".SH ENVIRONMENT\n.TP\n.B SHARDPLAN_SERVER\nthe daemon; without it a private one is "
         "started, with its cache under $XDG_CACHE_HOME\n.TP\n.B SHARDPLAN_IDLE_SECONDS\nhow long "
         "the private daemon stays without calls (default: 600)\n.TP\n.B SHARDPLAN_RETRY_SECONDS\n"
         "how long a busy daemon is asked again (default: 120)\n.TP\n.B SHARDPLAN_TLS_CA, "
         "SHARDPLAN_TLS_CERT, SHARDPLAN_TLS_KEY\nPEM files for TLS\n.TP\n.B SHARDPLAN_TOKEN\n"
         "a secret that the daemon knows\n.SH EXIT STATUS\n0 done, 1 refused, 2 usage, 3 daemon "
         "not reachable.\n.SH SEE ALSO\n.BR shardpland (8)");
}

static void print_markdown(sp_arena *arena)
{
    const sp_command *command;
    for (int i = 0; (command = sp_command_at(i)); i++) {
        printf("### %s\n\n`%s`\n\n%s.\n\n", command->name, sp_usage_line(arena, command),
               command->summary);
        const sp_option *option;
        int listed = 0;
        for (; (option = sp_option_at(command, listed)) && !is_common(option); listed++)
            printf("- `%s`: %s\n", spelling_of(arena, option), option->help);
        if (listed)
            putchar('\n');
    }
}

/* The words that may follow `group`; with "", the first words. */
static void print_next_words(const char *group)
{
    const size_t length = strlen(group);
    const sp_command *command;
    for (int i = 0; (command = sp_command_at(i)); i++)
        if (strncmp(command->name, group, length) == 0)
            printf("%.*s ", (int)strcspn(command->name + length, " "), command->name + length);
}

static void print_completion(sp_arena *arena)
{
    puts("# shellcheck shell=bash\n_shardplan() {\n    local typed=${COMP_WORDS[COMP_CWORD]} "
         "words=\n"
         "    case \"${COMP_WORDS[*]:1:COMP_CWORD-1} \" in");
    const sp_command *command;
    const char *last_group = "";
    for (int i = 0; (command = sp_command_at(i)); i++) {
        printf("    '%s '*) [[ $typed == -* ]] && words='", command->name);
        const sp_option *option;
        for (int at = 0; (option = sp_option_at(command, at)); at++)
            printf("--%s ", option->name);
        puts("' ;;");
        const char *group = sp_strndup(arena, command->name, strcspn(command->name, " ") + 1);
        if (strchr(group, ' ') && strcmp(group, last_group) != 0) {
            printf("    '%s') words='", last_group = group);
            print_next_words(group);
            puts("' ;;");
        }
    }
    fputs("    ' ') words='", stdout);
    print_next_words("");
    puts("' ;;\n    esac\n    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$typed\")\n}\n"
         "complete -o default -F _shardplan shardplan");
}

static bool run_manual(sp_cli *cli, sp_error *error)
{
    const char *format = sp_cli_argument(cli, 0);
    if (sp_cli_has(cli, "json"))
        return sp_cli_misused(cli, error, "manual has no JSON form");
    if (sp_same_name(format, "man"))
        print_man_page(cli->arena);
    else if (sp_same_name(format, "markdown"))
        print_markdown(cli->arena);
    else if (sp_same_name(format, "bash"))
        print_completion(cli->arena);
    else
        return sp_cli_misused(cli, error, "'%.80s' is not man, markdown or bash", format);
    return true;
}

const sp_command sp_help_commands[] = {
    {"manual", "FORMAT", "Print all commands as a man page, markdown, or bash completion",
     run_manual},
    {0},
};
