/* Reads the command line against the commands' tables, and answers questions about it. */
#include "base/suggest.h"
#include "client/cli/cli.h"

#include <stdarg.h>
#include <string.h>

bool sp_cli_misused(sp_cli *cli, sp_error *error, const char *format, ...)
{
    char message[sizeof error->message];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    cli->misused = true;
    return sp_fail(error, SP_INVALID, "%s", message);
}

static bool is_option(const char *word)
{
    return word[0] == '-' && word[1];
}

static bool is_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

/* Takes the next word that is no option out of the line. Only common options may precede it. */
static const char *take_name(char **words)
{
    while (*words && is_option(*words))
        words += strcmp(*words, "--server") == 0 && words[1] ? 2 : 1;
    const char *name = *words;
    for (; *words; words++)
        words[0] = words[1];
    return name;
}

static bool asks_for_help(char *const *words)
{
    for (; *words && strcmp(*words, "--") != 0; words++)
        if (is_help(*words))
            return true;
    return false;
}

static bool find_command(sp_cli *cli, const char *name, sp_error *error)
{
    sp_suggestion suggestion = {name};
    bool is_group = false;
    const sp_command *command;
    for (int i = 0; (command = sp_command_at(i)); i++) {
        if (sp_same_name(name, command->name)) {
            cli->command = command;
            return true;
        }
        const char *group = sp_strndup(cli->arena, command->name, strcspn(command->name, " "));
        is_group |= sp_same_name(name, group);
        sp_suggestion_offer(&suggestion, strchr(name, ' ') ? command->name : group);
    }
    if (!is_group)
        return sp_cli_misused(cli, error, "unknown command '%.80s'%s", name,
                              sp_suggestion_text(cli->arena, &suggestion));
    const char *second = take_name(cli->words);
    if (second)
        return find_command(cli, sp_format(cli->arena, "%s %s", name, second), error);
    if (!asks_for_help(cli->words))
        return sp_cli_misused(cli, error, "'%s' needs a subcommand", name);
    sp_print_overview(name);
    return true;
}

/* `name` is without dashes: a letter, or a long name. */
static const sp_option *find_option(sp_cli *cli, const char *name, bool is_long, sp_error *error)
{
    sp_suggestion suggestion = {name};
    const sp_option *option;
    for (int i = 0; (option = sp_option_at(cli->command, i)); i++) {
        if (is_long ? sp_same_name(name, option->name) : option->letter == *name && !name[1])
            return option;
        sp_suggestion_offer(&suggestion, option->name);
    }
    if (suggestion.nearest)
        suggestion.nearest = sp_format(cli->arena, "--%s", suggestion.nearest);
    sp_cli_misused(cli, error, "%s has no option %s%.80s%s", cli->command->name,
                   is_long ? "--" : "-", name, sp_suggestion_text(cli->arena, &suggestion));
    return NULL;
}

/* Moves `at` past the value, if that is a word of its own. */
static bool read_option(sp_cli *cli, char ***at, sp_error *error)
{
    const bool is_long = (**at)[1] == '-';
    char *value = sp_strdup(cli->arena, **at + 1 + is_long);
    const sp_option *option = find_option(cli, strsep(&value, "="), is_long, error);
    if (!option)
        return false;
    if (!option->value && value)
        return sp_cli_misused(cli, error, "--%s takes no value", option->name);
    if (option->value && !value) {
        if (!(*at)[1] || strncmp((*at)[1], "--", 2) == 0)
            return sp_cli_misused(cli, error, "--%s needs a value: %s", option->name,
                                  option->value);
        value = *++*at;
    }
    *SP_PUSH(cli->arena, &cli->options) = (sp_given_option){option, value};
    return true;
}

static bool check_counts(sp_cli *cli, sp_error *error)
{
    const sp_command *command = cli->command;
    char *names = sp_strdup(cli->arena, command->arguments ? command->arguments : "");
    int count = 0;
    for (char *name, *rest; (name = strtok_r(names, " ", &rest)); names = NULL) {
        if (count >= cli->arguments.count && *name != '[')
            return sp_cli_misused(cli, error, "%s needs %s", command->name, name);
        count += strstr(name, "...") ? cli->arguments.count : 1;
    }
    if (cli->arguments.count > count)
        return sp_cli_misused(cli, error, "unexpected argument '%.200s'",
                              cli->arguments.items[count]);
    const sp_option *option;
    for (int i = 0; (option = sp_option_at(command, i)); i++)
        if (option->required && !sp_cli_has(cli, option->name))
            return sp_cli_misused(cli, error, "%s needs --%s %s", command->name, option->name,
                                  option->value);
    return true;
}

static bool parse_without_command(sp_cli *cli, sp_error *error)
{
    if (cli->words[0] && strcmp(cli->words[0], "--version") == 0)
        puts("shardplan " SP_VERSION);
    else if (asks_for_help(cli->words))
        sp_print_overview(NULL);
    else
        return sp_cli_misused(cli, error, "no command");
    return true;
}

bool sp_cli_parse(sp_cli *cli, sp_error *error)
{
    const char *name = take_name(cli->words);
    if (name && strcmp(name, "help") == 0) {
        char **end = cli->words;
        while (*end)
            end++;
        *end = "--help"; /* take_name has left room */
        name = take_name(cli->words);
    }
    if (!name)
        return parse_without_command(cli, error);
    if (!find_command(cli, name, error))
        return false;
    if (cli->command && asks_for_help(cli->words)) {
        sp_print_help(cli->arena, cli->command);
        cli->command = NULL;
    }
    bool options_ended = false;
    for (char **at = cli->words; cli->command && *at; at++) {
        if (options_ended || !is_option(*at))
            *SP_PUSH(cli->arena, &cli->arguments) = *at;
        else if (strcmp(*at, "--") == 0)
            options_ended = true;
        else if (!read_option(cli, &at, error))
            return false;
    }
    return !cli->command || check_counts(cli, error);
}

const char *sp_cli_argument(const sp_cli *cli, int index)
{
    return index < cli->arguments.count ? cli->arguments.items[index] : NULL;
}

/* The last one wins, so that an alias or a script's default can be overridden. */
static const sp_given_option *find_given(const sp_cli *cli, const char *name)
{
    for (int i = cli->options.count - 1; i >= 0; i--)
        if (strcmp(cli->options.items[i].option->name, name) == 0)
            return &cli->options.items[i];
    return NULL;
}

bool sp_cli_has(const sp_cli *cli, const char *name)
{
    return find_given(cli, name) != NULL;
}

const char *sp_cli_value(const sp_cli *cli, const char *name)
{
    const sp_given_option *given = find_given(cli, name);
    return given ? given->value : NULL;
}

char **sp_cli_values(const sp_cli *cli, const char *name, size_t *count)
{
    char **values = SP_NEW(cli->arena, char *, cli->options.count + 1);
    *count = 0;
    for (int i = 0; i < cli->options.count; i++)
        if (strcmp(cli->options.items[i].option->name, name) == 0)
            values[(*count)++] = cli->options.items[i].value;
    return values;
}

bool sp_cli_bytes(sp_cli *cli, const char *name, int64_t *bytes, sp_error *error)
{
    const char *text = sp_cli_value(cli, name);
    if (!text)
        return true;
    if (!sp_parse_bytes(text, bytes, error))
        return sp_fail_in(error, "--%s", name);
    if (*bytes && *bytes < 1024 && !text[strspn(text, "0123456789.")])
        sp_cli_warn(cli, "--%s %s is in bytes; did you mean %sGiB?", name, text, text);
    return true;
}

bool sp_cli_seconds(const sp_cli *cli, const char *name, double *seconds, sp_error *error)
{
    const char *text = sp_cli_value(cli, name);
    return !text || sp_parse_seconds(text, seconds, error) || sp_fail_in(error, "--%s", name);
}

bool sp_cli_int(const sp_cli *cli, const char *name, int64_t least, int64_t most, int64_t *value,
                sp_error *error)
{
    const char *text = sp_cli_value(cli, name);
    return !text || sp_parse_int(text, least, most, value, error) ||
           sp_fail_in(error, "--%s", name);
}

bool sp_cli_mesh(const sp_cli *cli, const char *name, int64_t **sizes, size_t *axes,
                 sp_error *error)
{
    const char *text = sp_cli_value(cli, name);
    if (!text)
        return true;
    int64_t *parsed = SP_NEW(cli->arena, int64_t, SP_PARSED_MESH_AXES);
    int count;
    if (!sp_parse_mesh(text, parsed, &count, error))
        return sp_fail_in(error, "--%s", name);
    *sizes = parsed;
    *axes = (size_t)count;
    return true;
}
