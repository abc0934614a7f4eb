/* What a running command uses: the daemon, and its output. */
#include "client/cli/cli.h"

#include "base/text.h"
#include "client/lib/private_daemon.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

sp_arena *sp_cli_arena(const sp_cli *cli)
{
    return cli->arena;
}

sp_channel *sp_cli_channel(sp_cli *cli, sp_error *error)
{
    if (cli->channel)
        return cli->channel;
    const char *address = sp_named_server(sp_cli_value(cli, "server"));
    cli->channel_is_private = !address;
    if (!address && !(address = sp_private_daemon_start(cli->arena, error)))
        return NULL;
    return cli->channel = sp_channel_open(address, error);
}

/* A private daemon may have been leaving, idle, just as we found it. */
static bool should_try_again(sp_cli *cli, const sp_error *error)
{
    if (!cli->channel || !cli->channel_is_private || !sp_channel_never_connected(error))
        return false;
    sp_channel_close(cli->channel);
    cli->channel = NULL;
    return true;
}

void *sp_cli_call(sp_cli *cli, const char *method, const void *request,
                  const ProtobufCMessageDescriptor *response_type, sp_error *error)
{
    for (int attempt = 0;; attempt++) {
        sp_channel *channel = sp_cli_channel(cli, error);
        void *response =
            channel ? sp_channel_call(channel, cli->arena, method, request, response_type, error)
                    : NULL;
        if (response || attempt || !should_try_again(cli, error))
            return response;
    }
}

bool sp_cli_stream(sp_cli *cli, const char *method, const void *request,
                   const ProtobufCMessageDescriptor *response_type, sp_message_sink *sink,
                   void *context, sp_error *error)
{
    for (int attempt = 0;; attempt++) {
        sp_channel *channel = sp_cli_channel(cli, error);
        const bool done = channel && sp_channel_stream(channel, cli->arena, method, request,
                                                       response_type, sink, context, error);
        if (done || attempt || !should_try_again(cli, error))
            return done;
    }
}

sp_json *sp_cli_json(sp_cli *cli)
{
    if (!cli->json && sp_cli_has(cli, "json"))
        cli->json = sp_json_create(cli->arena, true);
    return cli->json;
}

static char *formatted(sp_arena *arena, const char *format, va_list args)
{
    va_list measuring, writing;
    va_copy(measuring, args);
    const size_t size = (size_t)vsnprintf(NULL, 0, format, measuring) + 1;
    va_end(measuring);
    char *text = SP_NEW(arena, char, size);
    va_copy(writing, args);
    vsnprintf(text, size, format, writing);
    va_end(writing);
    return text;
}

/* Formatting the format up to each of its own line breaks tells where they end up in the text. */
const char *sp_cli_escaped(sp_cli *cli, const char *format, va_list args)
{
    sp_text escaped = {cli->arena};
    size_t done = 0;
    for (const char *end = strchrnul(format, '\n');; end = strchrnul(end + 1, '\n')) {
        const char *start = sp_strndup(cli->arena, format, (size_t)(end - format));
        const char *text = formatted(cli->arena, start, args);
        sp_text_puts(&escaped, sp_printable(cli->arena, text + done));
        if (!*end)
            return sp_text_string(&escaped);
        sp_text_puts(&escaped, "\n");
        done = strlen(text) + 1;
    }
}

void sp_cli_print(sp_cli *cli, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    fputs(sp_cli_escaped(cli, format, args), stdout);
    va_end(args);
}

void sp_cli_warn(sp_cli *cli, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    fflush(stdout);
    fprintf(stderr, "shardplan: %s\n", sp_cli_escaped(cli, format, args));
    va_end(args);
}
