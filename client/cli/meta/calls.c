#include "client/cli/meta/calls.h"

#include "base/text.h"
#include "client/cli/meta/graph_argument.h"
#include "client/cli/meta/show.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <zlib.h>

enum { MAX_FILE_BYTES = 1 << 30, LINES_A_BATCH = 2048, BYTES_A_BATCH = 1 << 20 };

static void *allocate(void *arena, unsigned count, unsigned size)
{
    return sp_alloc(arena, count, size);
}

static void leave(void *arena, void *block)
{
    (void)arena, (void)block;
}

static bool unzip(sp_arena *arena, sp_bytes *contents, sp_error *error)
{
    enum { GZIP_WINDOW = 16 + MAX_WBITS };
    if (contents->length < 2 || memcmp(contents->data, "\x1f\x8b", 2) != 0)
        return true;
    z_stream stream = {(Bytef *)contents->data, (uInt)contents->length, .zalloc = allocate,
                       .zfree = leave, .opaque = arena};
    sp_text text = {arena};
    int status = inflateInit2(&stream, GZIP_WINDOW);
    while (status == Z_OK && text.length <= MAX_FILE_BYTES) {
        Bytef piece[1 << 14];
        stream.next_out = piece;
        stream.avail_out = sizeof piece;
        status = inflate(&stream, Z_NO_FLUSH);
        sp_text_append(&text, piece, sizeof piece - stream.avail_out);
        if (status == Z_STREAM_END && stream.avail_in)
            status = inflateReset(&stream); /* files may be joined */
    }
    *contents = (sp_bytes){sp_text_string(&text), text.length};
    if (status == Z_OK)
        return sp_fail(error, SP_TOO_LARGE, "it holds more than %s; split it",
                       sp_bytes_text(arena, MAX_FILE_BYTES));
    return status == Z_STREAM_END || sp_fail(error, SP_INVALID, "it is cut off or damaged");
}

typedef struct batch {
    sp_arena *arena;
    Shardplan__V1__OpsRequest request;
    int line_count;
    const char *errors[LINES_A_BATCH]; /* of the lines that could not be read */
} batch;

static void add_rule(Shardplan__V1__OpCall *call, const Shardplan__V1__GraphOptions *options)
{
    for (size_t i = 0; i < options->n_rules; i++) {
        const size_t length = strlen(options->rules[i]->op);
        if (strncmp(call->op, options->rules[i]->op, length) == 0 &&
            (!call->op[length] || strcmp(call->op + length, ".default") == 0))
            call->rule = options->rules[i]->rule;
    }
}

/* Reads lines from the start of `rest`, and moves it on. */
static batch *read_batch(sp_cli *cli, sp_arena *arena, const Shardplan__V1__GraphOptions *options,
                         sp_bytes *rest)
{
    batch *lines = SP_NEW(arena, batch, 1);
    sp_arena *scratch = sp_arena_child(arena);
    lines->arena = arena;
    shardplan__v1__ops_request__init(&lines->request);
    lines->request.calls = SP_NEW(arena, Shardplan__V1__OpCall *, LINES_A_BATCH);
    lines->request.no_cache = sp_cli_has(cli, "no-cache");
    const char *start = rest->data, *at = start, *end = at + rest->length;
    for (; at < end && lines->line_count < LINES_A_BATCH && at - start < BYTES_A_BATCH;
         lines->line_count++) {
        const char *line_break = memchr(at, '\n', (size_t)(end - at));
        const sp_bytes line = {at, (size_t)((line_break ? line_break + 1 : end) - at)};
        sp_error error;
        Shardplan__V1__OpCall *call = sp_call_from_line(arena, scratch, line, &error);
        if (call) {
            add_rule(call, options);
            call->no_grad = sp_cli_has(cli, "inference");
            lines->request.calls[lines->request.n_calls++] = call;
        } else {
            lines->errors[lines->line_count] = sp_strdup(arena, sp_printable(arena, error.message));
        }
        at += line.length;
        sp_arena_reset(scratch);
    }
    *rest = (sp_bytes){at, (size_t)(end - at)};
    return lines;
}

static bool answer_batch(sp_cli *cli, const batch *lines, sp_error *error)
{
    const Shardplan__V1__OpsResponse *response =
        sp_cli_call(cli, "/shardplan.v1.Meta/InferOps", &lines->request,
                    &shardplan__v1__ops_response__descriptor, error);
    if (!response)
        return false;
    if (response->n_answers != lines->request.n_calls)
        return sp_fail(error, SP_INTERNAL, "the daemon answered %zu of %zu calls",
                       response->n_answers, lines->request.n_calls);
    sp_arena *scratch = sp_arena_child(lines->arena);
    Shardplan__V1__OpMeta *const *answer = response->answers;
    for (int i = 0; i < lines->line_count; i++, sp_arena_reset(scratch)) {
        Shardplan__V1__OpMeta unread = SHARDPLAN__V1__OP_META__INIT;
        unread.error = (char *)lines->errors[i];
        sp_json *json = sp_json_create(scratch, false);
        sp_json_op_meta(json, unread.error ? &unread : *answer++);
        fputs(sp_json_text(json), stdout);
    }
    return true;
}

bool sp_cli_answer_calls(sp_cli *cli, const char *path, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli), *batch_arena = sp_arena_child(arena);
    Shardplan__V1__GraphOptions *options;
    sp_bytes rest;
    if (!sp_cli_graph_options(cli, &options, error) ||
        !sp_file_read(arena, path, MAX_FILE_BYTES, &rest, error))
        return false;
    if (!unzip(arena, &rest, error))
        return sp_fail_in(error, "%s", path);
    rest = sp_utf8_from_file(arena, rest);
    while (rest.length && isspace(((const unsigned char *)rest.data)[rest.length - 1]))
        rest.length--;
    for (; rest.length; sp_arena_reset(batch_arena))
        if (!answer_batch(cli, read_batch(cli, batch_arena, options, &rest), error))
            return false;
    return true;
}
