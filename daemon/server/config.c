#include "daemon/server/config.h"

#include "base/checked.h"
#include "base/file.h"
#include "base/parse.h"
#include "base/suggest.h"
#include "base/utf8.h"
#include "proto/message.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <uv.h>

enum { MAX_FILE_BYTES = 1 << 20 };

typedef struct setting setting;
typedef bool setting_reader(sp_config *config, const setting *key, char *text, sp_error *error);

struct setting {
    const char *name, *value; /* `value` is NULL for a flag */
    setting_reader *read;
    size_t offset;
    const char *help;
    int64_t least, most;
};

static void *member(sp_config *config, const setting *key)
{
    return (char *)config + key->offset;
}

static bool read_path(sp_config *config, const setting *key, char *text, sp_error *error)
{
    *(char **)member(config, key) = text;
    return *text || sp_fail(error, SP_INVALID, "the path is empty");
}

static bool read_flag(sp_config *config, const setting *key, char *text, sp_error *error)
{
    return sp_parse_bool(text, member(config, key), error);
}

static bool read_count(sp_config *config, const setting *key, char *text, sp_error *error)
{
    return sp_parse_int(text, key->least, key->most, member(config, key), error);
}

static bool read_size(sp_config *config, const setting *key, char *text, sp_error *error)
{
    int64_t *bytes = member(config, key);
    if (!sp_parse_bytes(text, bytes, error))
        return false;
    if (*bytes < key->least)
        return sp_fail(error, SP_INVALID, "it must be at least %d KiB", (int)(key->least >> 10));
    return !key->most || *bytes <= key->most ||
           sp_fail(error, SP_INVALID, "it must be at most %d MiB", (int)(key->most >> 20));
}

static bool read_seconds(sp_config *config, const setting *key, char *text, sp_error *error)
{
    double *seconds = member(config, key);
    return sp_parse_seconds(text, seconds, error) &&
           (*seconds <= 1e9 || sp_fail(error, SP_INVALID, "'%s' is too long a time", text));
}

static bool read_mode(sp_config *config, const setting *key, char *text, sp_error *error)
{
    char *end;
    const long mode = strtol(text, &end, 8);
    *(int64_t *)member(config, key) = mode;
    return (end != text && !*end && mode >= 0 && mode <= 0777) ||
           sp_fail(error, SP_INVALID, "'%s' is not an octal mode such as 0660", text);
}

static bool read_listen(sp_config *config, const setting *key, char *text, sp_error *error)
{
    (void)key;
    return sp_address_parse(text, SP_PUSH(config->arena, &config->listen), error);
}

static bool read_metrics(sp_config *config, const setting *key, char *text, sp_error *error)
{
    (void)key;
    return sp_address_parse(text, &config->metrics, error) &&
           (!config->metrics.path[0] || sp_fail(error, SP_INVALID, "it must be HOST:PORT"));
}

static bool read_level(sp_config *config, const setting *key, char *text, sp_error *error)
{
    (void)key;
    static const struct {
        const char *name;
        sp_log_level level;
    } levels[] = {{"error", SP_LOG_ERROR},
                  {"warning", SP_LOG_WARNING},
                  {"warn", SP_LOG_WARNING},
                  {"info", SP_LOG_INFO},
                  {"debug", SP_LOG_DEBUG}};
    for (int i = 0; i < SP_COUNT_OF(levels); i++)
        if (sp_same_name(text, levels[i].name)) {
            config->log_level = levels[i].level;
            return true;
        }
    return sp_fail(error, SP_INVALID, "'%s' is not error, warning, info or debug", text);
}

static bool read_token(sp_config *config, const setting *key, char *text, sp_error *error)
{
    (void)key;
    return sp_access_add_token(config->arena, &config->access, text, error);
}

static bool read_grant(sp_config *config, const setting *key, char *text, sp_error *error)
{
    (void)key;
    return sp_access_add_grant(config->arena, &config->access, text, error);
}

#define AT(field) offsetof(sp_config, field)

static const setting settings[] = {
    {"listen", "ADDR", read_listen, 0, "serve on HOST:PORT or unix:PATH; may be repeated"},
    {"db", "FILE", read_path, AT(db), "the cache's SQLite database"},
    {"metrics", "HOST:PORT", read_metrics, 0, "serve Prometheus metrics at /metrics"},
    {"cache-size", "BYTES", read_size, AT(cache_size), "the cache's cap (default: 1GiB)"},
    {"solve-threads", "N", read_count, AT(solve_threads),
     "searches at once (default: one a core, from 2 to 16)", 1, 1024},
    {"max-queue", "N", read_count, AT(max_queue), "searches that may wait (default: 64)", 0,
     1000000},
    {"max-calls", "N", read_count, AT(max_calls), "calls open at once (default: 8192)", 1, 1000000},
    {"max-connections", "N", read_count, AT(max_connections),
     "connections open at once, idle ones too (default: 16384)", 1, 1000000},
    {"max-message-size", "BYTES", read_size, AT(max_message_size),
     "the largest request (default and most: 256MiB)", 1 << 10, SP_MAX_MESSAGE_BYTES},
    {"request-memory", "BYTES", read_size, AT(request_memory),
     "memory for one request (default: 4GiB)", 64 << 10},
    {"queue-memory", "BYTES", read_size, AT(queue_memory),
     "memory for waiting requests, and for unread answers (default: 2GiB)", 64 << 10},
    {"tls-cert", "FILE", read_path, AT(tls_cert), "serve TCP with TLS: the certificate chain"},
    {"tls-key", "FILE", read_path, AT(tls_key), "its private key"},
    {"tls-client-ca", "FILE", read_path, AT(tls_client_ca),
     "admit clients with a certificate from this authority"},
    {"token", "NAME:FILE", read_token, 0, "admit the bearer of the file's secret; may be repeated"},
    {"grant", "WHO:RIGHTS", read_grant, 0, "as in 'user alice: cache, jobs'; may be repeated"},
    {"insecure", NULL, read_flag, AT(insecure), "serve any address without TLS or credentials"},
    {"socket-mode", "MODE", read_mode, AT(socket_mode), "of Unix sockets (default: 0666)"},
    {"log-level", "LEVEL", read_level, 0, "error, warning, info (the default) or debug"},
    {"drain-timeout", "SECONDS", read_seconds, AT(drain_timeout),
     "how long open calls get after SIGTERM (default: 30)"},
    {"idle-timeout", "SECONDS", read_seconds, AT(idle_timeout),
     "exit after this long without calls (default: 0, never)"},
    {"background", NULL, read_flag, AT(background), "return once ready, and serve on"},
};

static const setting config_option = {"config", "FILE", .help = "read settings from this file"};

sp_config *sp_config_defaults(sp_arena *arena)
{
    const sp_config defaults = {
        .arena = arena,
        .cache_size = 1LL << 30,
        .max_message_size = SP_MAX_MESSAGE_BYTES,
        .request_memory = 4LL << 30,
        .queue_memory = 2LL << 30,
        .solve_threads = sp_max(2, sp_min(uv_available_parallelism(), 16)),
        .max_queue = 64,
        .max_calls = 8192,
        .max_connections = 16384,
        .socket_mode = 0666,
        .drain_timeout = 30,
        .log_level = SP_LOG_INFO,
    };
    return sp_copy(arena, &defaults, 1, sizeof defaults);
}

static const setting *find_setting(sp_arena *arena, const char *name, sp_error *error)
{
    sp_suggestion suggestion = {name};
    for (int i = 0; i < SP_COUNT_OF(settings); i++) {
        if (sp_same_name(name, settings[i].name))
            return &settings[i];
        sp_suggestion_offer(&suggestion, settings[i].name);
    }
    sp_error_set(error, SP_INVALID, "unknown setting '%.80s'%s", name,
                 sp_suggestion_text(arena, &suggestion));
    return NULL;
}

/* Without its quotes, or without a comment after it. */
static char *bare_value(sp_arena *arena, char *text, sp_error *error)
{
    if (*text == '"' || *text == '\'') {
        char *end = strchr(text + 1, *text);
        const char *rest = end ? sp_trimmed(arena, end + 1) : NULL;
        if (rest && strchr("#;", *rest))
            return sp_strndup(arena, text + 1, (size_t)(end - text - 1));
        sp_error_set(error, SP_INVALID, "the quotes must enclose the whole value");
        return NULL;
    }
    for (char *at = text; *at; at++)
        if (strchr("#;", *at) && (at == text || isspace((unsigned char)at[-1])))
            return sp_trimmed(arena, sp_strndup(arena, text, (size_t)(at - text)));
    return text;
}

static bool read_line(sp_config *config, char *line, bool *seen, sp_error *error)
{
    sp_arena *arena = config->arena;
    if (strchr("#;", *line))
        return true;
    if (*line == '[')
        return sp_fail(error, SP_INVALID, "the file has no sections; remove '%.80s'", line);
    char *equals = strchr(line, '=');
    if (!equals)
        return sp_fail(error, SP_INVALID, "'%.80s' is not of the form 'key = value'", line);
    *equals = '\0';
    const setting *key = find_setting(arena, sp_trimmed(arena, line), error);
    if (!key)
        return false;
    const bool repeats =
        key->read == read_listen || key->read == read_token || key->read == read_grant;
    if (seen[key - settings] && !repeats)
        return sp_fail(error, SP_INVALID, "%s is set twice", key->name);
    seen[key - settings] = true;
    char *value = bare_value(arena, sp_trimmed(arena, equals + 1), error);
    return (value && key->read(config, key, value, error)) || sp_fail_in(error, "%s", key->name);
}

bool sp_config_read(sp_config *config, sp_bytes text, sp_error *error)
{
    text = sp_utf8_from_file(config->arena, text);
    if (text.length && memchr(text.data, '\0', text.length))
        return sp_fail(error, SP_INVALID, "it is not a text file");
    bool seen[SP_COUNT_OF(settings)] = {0};
    char *rest = sp_strndup(config->arena, text.data, text.length);
    const char *line_end = strchr(rest, '\n') ? "\n" : "\r";
    for (int number = 1; rest; number++)
        if (!read_line(config, sp_trimmed(config->arena, strsep(&rest, line_end)), seen, error))
            return sp_fail_in(error, "line %d", number);
    return true;
}

typedef struct option {
    const setting *key;
    char *value;
} option;

typedef struct loading {
    sp_arena *arena;
    char *const *arguments;
    SP_LIST(option) options;
    const char *path;
    sp_config *config;
    bool misused;
} loading;

static bool split_arguments(loading *job, sp_error *error)
{
    for (char *const *at = job->arguments; *at; at++) {
        if (strncmp(*at, "--", 2) != 0)
            return sp_fail(error, SP_INVALID, "unexpected argument '%s'", *at);
        char *value = sp_strdup(job->arena, *at + 2);
        const char *name = strsep(&value, "=");
        const setting *key = sp_same_name(name, config_option.name)
                                 ? &config_option
                                 : find_setting(job->arena, name, error);
        if (!key)
            return false;
        if (!value && key->value && !at[1])
            return sp_fail(error, SP_INVALID, "--%s needs a value: %s", key->name, key->value);
        if (!value)
            value = sp_strdup(job->arena, key->value ? *++at : "yes");
        if (key == &config_option)
            job->path = value;
        else
            *SP_PUSH(job->arena, &job->options) = (option){key, value};
    }
    return true;
}

static bool read_file(sp_config *config, const char *path, sp_error *error)
{
    sp_bytes text;
    return sp_file_read(config->arena, path, MAX_FILE_BYTES, &text, error) &&
           (sp_config_read(config, text, error) || sp_fail_in(error, "%s", path));
}

static bool apply_options(loading *job, sp_error *error)
{
    for (int i = 0; i < job->options.count; i++)
        if (job->options.items[i].key->read == read_listen)
            job->config->listen.count = 0;
    for (int i = 0; i < job->options.count; i++) {
        const option *given = &job->options.items[i];
        if (!given->key->read(job->config, given->key, given->value, error))
            return sp_fail_in(error, "--%s", given->key->name);
    }
    return true;
}

static bool check_whole(const sp_config *config, sp_error *error)
{
    if (!config->db)
        return sp_fail(error, SP_INVALID, "no database: give --db FILE");
    if (!config->tls_cert != !config->tls_key)
        return sp_fail(error, SP_INVALID, "tls-cert and tls-key go together");
    if (config->tls_client_ca && !config->tls_cert)
        return sp_fail(error, SP_INVALID, "tls-client-ca needs tls-cert and tls-key");
    return true;
}

static bool load(void *context, sp_error *error)
{
    loading *job = context;
    job->config = sp_config_defaults(job->arena);
    job->misused = true;
    if (!split_arguments(job, error))
        return false;
    job->misused = false;
    if (job->path && !read_file(job->config, job->path, error))
        return false;
    job->misused = true;
    if (!apply_options(job, error) || !check_whole(job->config, error))
        return false;
    job->misused = false;
    return sp_access_resolve(job->arena, &job->config->access, error);
}

sp_config *sp_config_load(char *const *arguments, bool *misused, sp_error *error)
{
    loading job = {sp_arena_create(0), arguments};
    const bool loaded = job.arena ? sp_guard(load, &job, error) : sp_fail_no_memory(error);
    *misused = job.misused;
    if (loaded)
        return job.config;
    sp_arena_destroy(job.arena);
    return NULL;
}

void sp_config_destroy(sp_config *config)
{
    if (config)
        sp_arena_destroy(config->arena);
}

#define SUMMARY "plan how to shard PyTorch graphs, and cache the plans"

static const setting *listed(int index)
{
    return index == 0                       ? &config_option
           : index <= SP_COUNT_OF(settings) ? &settings[index - 1]
                                            : NULL;
}

void sp_config_print_help(FILE *out)
{
    fputs("shardpland: " SUMMARY "\n\nusage: shardpland --listen ADDR --db FILE [OPTION]...\n\n",
          out);
    const setting *key;
    for (int i = 0; (key = listed(i)); i++)
        fprintf(out, "  --%s %-*s %s\n", key->name, 23 - (int)strlen(key->name),
                key->value ? key->value : "", key->help);
    fputs("\nEach option is also a key of the config file: cache-size = 4GiB\n", out);
}

void sp_config_print_manual(FILE *out)
{
    fputs(".TH SHARDPLAND 8 \"\" \"shardplan " SP_VERSION "\"\n.SH NAME\nshardpland \\- " SUMMARY
          "\n.SH SYNOPSIS\n.B shardpland\n\\-\\-listen ADDR \\-\\-db FILE [OPTION]...\n"
          ".SH OPTIONS\nEach option is also a key of the config file, as in\n"
          ".BR \"cache\\-size = 4GiB\" .\nThe command line overrides the file.\n",
          out);
    const setting *key;
    for (int i = 0; (key = listed(i)); i++)
        fprintf(out, ".TP\n\\fB\\-\\-%s\\fR %s\n%s\n", key->name, key->value ? key->value : "",
                key->help);
    fputs(".SH SIGNALS\nSIGTERM and SIGINT let open calls finish, then exit; a second one cancels "
          "them.\nSIGHUP reads the config file again.\n.SH SEE ALSO\n.BR shardplan (1)\n",
          out);
}
