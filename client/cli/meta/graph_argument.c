#include "client/cli/meta/graph_argument.h"

#include "base/advice.h"
#include "client/cli/meta/hf_model.h"
#include "client/lib/graph/graph_file.h"

#include <string.h>

const sp_option sp_graph_cli_options[] = {
    {"bind", "SYMBOL=N", "give a symbolic size a value", .repeated = true},
    {"dynamic", "INPUT:DIM", "make a dimension of an input symbolic", .repeated = true},
    {"rule", "OP=RULE", "a rule for an op of your own: 'my.op=b k, n k -> b n'", .repeated = true},
    {"batch", "ROWS", "with hf:NAME or hf:FOLDER as the graph: the rows of its batch"},
    {"length", "TOKENS", "with hf:NAME or hf:FOLDER: the tokens in a row, or an image's side"},
    {0},
};

/* Cuts an option's value at the first of `separators`. */
static bool split_value(sp_cli *cli, const sp_option *option, const char *value,
                        const char *separators, char **left, char **right, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    const size_t length = strcspn(value, separators);
    *left = sp_trimmed(arena, sp_strndup(arena, value, length));
    *right = sp_trimmed(arena, value + length + (value[length] != 0));
    return (**left && **right) || sp_cli_misused(cli, error, "--%s takes %s, not '%s'",
                                                 option->name, option->value, value);
}

static bool read_bindings(sp_cli *cli, Shardplan__V1__GraphOptions *options, sp_error *error)
{
    const sp_option *option = &sp_graph_cli_options[0];
    char **values = sp_cli_values(cli, option->name, &options->n_bindings), *number;
    options->bindings = sp_messages_new(
        sp_cli_arena(cli), &shardplan__v1__graph_options__binding__descriptor, options->n_bindings);
    for (size_t i = 0; i < options->n_bindings; i++) {
        if (!split_value(cli, option, values[i], "=", &options->bindings[i]->symbol, &number,
                         error))
            return false;
        if (!sp_parse_int(number, INT64_MIN, INT64_MAX, &options->bindings[i]->value, error))
            return sp_fail_in(error, "--bind %s", values[i]);
    }
    return true;
}

static bool read_dynamic(sp_cli *cli, Shardplan__V1__GraphOptions *options, sp_error *error)
{
    const sp_option *option = &sp_graph_cli_options[1];
    char **values = sp_cli_values(cli, option->name, &options->n_dynamic), *number;
    options->dynamic =
        sp_messages_new(sp_cli_arena(cli), &shardplan__v1__graph_options__dynamic_dim__descriptor,
                        options->n_dynamic);
    for (size_t i = 0; i < options->n_dynamic; i++) {
        int64_t dim;
        if (!split_value(cli, option, values[i], ":=", &options->dynamic[i]->input, &number, error))
            return false;
        if (!sp_parse_int(number, INT32_MIN, INT32_MAX, &dim, error))
            return sp_fail_in(error, "--dynamic %s", values[i]);
        options->dynamic[i]->dim = (int32_t)dim;
    }
    return true;
}

static bool read_rules(sp_cli *cli, Shardplan__V1__GraphOptions *options, sp_error *error)
{
    const sp_option *option = &sp_graph_cli_options[2];
    char **values = sp_cli_values(cli, option->name, &options->n_rules);
    options->rules = sp_messages_new(
        sp_cli_arena(cli), &shardplan__v1__graph_options__user_rule__descriptor, options->n_rules);
    for (size_t i = 0; i < options->n_rules; i++)
        if (!split_value(cli, option, values[i], "=", &options->rules[i]->op,
                         &options->rules[i]->rule, error))
            return false;
    return true;
}

bool sp_cli_graph_options(sp_cli *cli, Shardplan__V1__GraphOptions **options, sp_error *error)
{
    *options = sp_message_new(sp_cli_arena(cli), &shardplan__v1__graph_options__descriptor);
    return read_bindings(cli, *options, error) && read_dynamic(cli, *options, error) &&
           read_rules(cli, *options, error);
}

bool sp_cli_graph_for(sp_cli *cli, sp_graph_use use, Shardplan__V1__Graph **graph,
                      Shardplan__V1__GraphOptions **options, sp_error *error)
{
    if (!sp_cli_graph_options(cli, options, error))
        return false;
    if (sp_hf_model_name(cli))
        return (*graph = sp_hf_model_load(cli, use, error));
    if (sp_cli_has(cli, "batch") || sp_cli_has(cli, "length"))
        return sp_cli_misused(cli, error,
                              "--batch and --length go with hf:NAME; a file has the sizes that it "
                              "was exported with. " SP_HOW_TO_EXPORT_ANY_BATCH
                              ", and choose a size with --bind");
    return (*graph = sp_graph_file_load(sp_cli_arena(cli), sp_cli_argument(cli, 0), error));
}

bool sp_cli_graph(sp_cli *cli, Shardplan__V1__Graph **graph, Shardplan__V1__GraphOptions **options,
                  sp_error *error)
{
    sp_graph_use use = {.inference = sp_cli_has(cli, "inference")};
    return sp_cli_int(cli, "global-batch", 1, INT64_MAX, &use.global_batch, error) &&
           sp_cli_graph_for(cli, use, graph, options, error);
}
