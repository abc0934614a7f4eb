/* How an area adds commands to `shardplan`.
 *
 * The frame parses the arguments, adds --json, --server and --help, and runs the command under
 * sp_guard. When that returns false the frame prints the error, and exits with 3 for
 * SP_UNAVAILABLE, 2 after sp_cli_misused, and 1 otherwise. Help, the man page and shell completion
 * are made from these tables. */
#pragma once

#include "base/file.h"
#include "base/parse.h"
#include "base/utf8.h"
#include "proto/channel.h"
#include "proto/json.h"

typedef struct sp_cli sp_cli;

typedef struct sp_option {
    const char *name;  /* "mesh", for --mesh */
    const char *value; /* what help calls its value, "FILE" for a path; NULL for a flag */
    const char *help;
    char letter; /* 'o', for -o */
    bool required, repeated;
} sp_option;

/* An area's table, `const sp_command sp_AREA_commands[]`, ends with {0}. */
typedef struct sp_command {
    const char *name;      /* "plan", "cache list" */
    const char *arguments; /* a word each: "GRAPH PLAN", "[GRAPH]" if optional, "KEY..." if many */
    const char *summary;
    bool (*run)(sp_cli *cli, sp_error *error);
    const sp_option *options; /* ends with {0}; may be NULL */
    /* Tables of options that several commands share, each ending with {0}. */
    const sp_option *shared_options[3];
} sp_command;

sp_arena *sp_cli_arena(const sp_cli *cli);

/* NULL past the last one. */
const char *sp_cli_argument(const sp_cli *cli, int index);
/* Whether the option was given, as in `sp_cli_has(cli, "json")`. */
bool sp_cli_has(const sp_cli *cli, const char *name);
/* NULL if it was not given. */
const char *sp_cli_value(const sp_cli *cli, const char *name);
/* All values of a repeated option, in order. */
char **sp_cli_values(const sp_cli *cli, const char *name, size_t *count);

/* These leave the output as it is if the option was not given. Errors name the option. */
bool sp_cli_bytes(sp_cli *cli, const char *name, int64_t *bytes, sp_error *error);
bool sp_cli_seconds(const sp_cli *cli, const char *name, double *seconds, sp_error *error);
bool sp_cli_int(const sp_cli *cli, const char *name, int64_t least, int64_t most, int64_t *value,
                sp_error *error);
/* Fills a repeated field: `sp_cli_mesh(cli, "mesh", &request.mesh, &request.n_mesh, error)`. */
bool sp_cli_mesh(const sp_cli *cli, const char *name, int64_t **sizes, size_t *axes,
                 sp_error *error);
/* For a misuse that the table cannot state, such as two options that exclude each other. */
bool sp_cli_misused(sp_cli *cli, sp_error *error, const char *format, ...) SP_PRINTF(3);

/* The daemon: --server, $SHARDPLAN_SERVER, or the private one, started if need be. */
sp_channel *sp_cli_channel(sp_cli *cli, sp_error *error);
/* sp_channel_call and sp_channel_stream on that channel and the command's arena. */
void *sp_cli_call(sp_cli *cli, const char *method, const void *request,
                  const ProtobufCMessageDescriptor *response_type, sp_error *error);
bool sp_cli_stream(sp_cli *cli, const char *method, const void *request,
                   const ProtobufCMessageDescriptor *response_type, sp_message_sink *sink,
                   void *context, sp_error *error);

/* With --json, the writer for the one value, printed if the command succeeds. Otherwise NULL. */
sp_json *sp_cli_json(sp_cli *cli);
/* printf to stdout, with control characters escaped. Only the format can break a line. */
void sp_cli_print(sp_cli *cli, const char *format, ...) SP_PRINTF(2);
/* The same to stderr, as a line that starts "shardplan: ". */
void sp_cli_warn(sp_cli *cli, const char *format, ...) SP_PRINTF(2);
