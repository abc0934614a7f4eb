/* shardplan route */
#include "base/text.h"
#include "client/cli/router/cluster.h"
#include "client/cli/router/steps.h"
#include "client/cli/table.h"
#include "shardplan/v1/route.pb-c.h"

#include <inttypes.h>
#include <string.h>

enum { SHOWN_TRANSFERS = 64 };

typedef SP_LIST(int64_t) number_list;

/* "8x8", "8,8" or "[8, 8]"; "" and "[]" are empty. */
static bool read_numbers(const sp_cli *cli, const char *option, int64_t most, number_list *numbers,
                         sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    if (!sp_cli_has(cli, option))
        return true;
    char *text = sp_trimmed(arena, sp_cli_value(cli, option));
    const size_t length = strlen(text);
    if (length >= 2 && strchr("[(", text[0]) && strchr("])", text[length - 1]))
        text = sp_trimmed(arena, sp_strndup(arena, text + 1, length - 2));
    for (char *rest = *text ? text : NULL; rest;) {
        const bool ends_in_comma = rest[strcspn(rest, "xX,")] == ',';
        if (!sp_parse_int(strsep(&rest, "xX,"), 0, most, SP_PUSH(arena, numbers), error))
            return sp_fail_in(error, "--%s", option);
        if (ends_in_comma && !*rest) /* as in Python's (8,) */
            break;
    }
    return true;
}

static bool read_request(sp_cli *cli, Shardplan__V1__RouteRequest *request, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    Shardplan__V1__LayoutChange *change = request->change =
        sp_message_new(arena, &shardplan__v1__layout_change__descriptor);
    number_list shape = {0}, hosts = {0};
    if (!read_numbers(cli, "shape", INT64_MAX, &shape, error) ||
        !read_numbers(cli, "hosts", INT32_MAX, &hosts, error) ||
        !sp_cli_mesh(cli, "mesh", &change->mesh, &change->n_mesh, error) ||
        !sp_cli_mesh(cli, "to-mesh", &change->to_mesh, &change->n_to_mesh, error) ||
        !sp_cli_cluster(cli, &request->cluster, error))
        return false;
    change->shape = shape.items;
    change->n_shape = (size_t)shape.count;
    change->from = sp_trimmed(arena, sp_cli_value(cli, "from"));
    change->to = sp_trimmed(arena, sp_cli_value(cli, "to"));
    if (sp_cli_has(cli, "dtype"))
        change->dtype = sp_trimmed(arena, sp_cli_value(cli, "dtype"));
    request->hosts = SP_NEW(arena, uint32_t, hosts.count);
    for (int index = 0; index < hosts.count; index++)
        request->hosts[request->n_hosts++] = (uint32_t)hosts.items[index];
    request->steps_only = sp_cli_has(cli, "steps-only");
    return true;
}

static void write_route(sp_arena *arena, sp_json *json, const Shardplan__V1__RouteResponse *route)
{
    sp_json_begin_object(json, NULL);
    sp_json_steps(arena, json, "steps", route->steps, route->n_steps);
    sp_json_begin_array(json, "transfers");
    for (size_t index = 0; index < route->n_transfers; index++)
        sp_json_message(json, NULL, route->transfers[index], SP_WRITE_DEFAULTS);
    sp_json_end_array(json);
    sp_json_int(json, "bytes", route->bytes);
    sp_json_double(json, "seconds", route->seconds);
    sp_json_end_object(json);
}

static void print_steps(sp_cli *cli, const Shardplan__V1__RouteResponse *route)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_table *table = sp_table_create(cli, "step|mesh axes|layout after|>traffic|>time");
    for (size_t index = 0; index < route->n_steps; index++) {
        const Shardplan__V1__Step *step = route->steps[index];
        sp_text axes = {arena};
        for (size_t at = 0; at < step->n_axes; at++)
            sp_text_printf(&axes, at ? ", %u" : "%u", step->axes[at]);
        sp_table_cell(table, "%s", sp_step_name(arena, step));
        sp_table_cell(table, "%s", step->n_axes ? sp_text_string(&axes) : "-");
        sp_table_cell(table, "%s", step->to);
        sp_table_cell(table, "%s", sp_bytes_text(arena, step->bytes));
        sp_table_cell(table, "%s", sp_seconds_text(arena, step->seconds));
    }
    sp_table_print(table, 0);
}

static void print_transfers(sp_cli *cli, const Shardplan__V1__RouteResponse *route)
{
    sp_table *table = sp_table_create(cli, ">phase|>from|>to|box|action");
    for (size_t index = 0; index < route->n_transfers && index < SHOWN_TRANSFERS; index++) {
        const Shardplan__V1__RouteTransfer *transfer = route->transfers[index];
        sp_text box = {sp_cli_arena(cli)};
        for (size_t dim = 0; dim < transfer->n_size && dim < transfer->n_offset; dim++)
            sp_text_printf(&box, "%s%" PRId64 ":%" PRId64, dim ? ", " : "", transfer->offset[dim],
                           transfer->offset[dim] + transfer->size[dim]);
        sp_table_cell(table, "%u", transfer->phase);
        sp_table_cell(table, "%u", transfer->src);
        sp_table_cell(table, "%u", transfer->dst);
        sp_table_cell(table, "[%s]", sp_text_string(&box));
        sp_table_cell(table, "%s", transfer->reduce ? "reduce" : "copy");
    }
    sp_cli_print(cli, "\n");
    sp_table_print(table, 0);
    if (route->n_transfers > SHOWN_TRANSFERS)
        sp_cli_print(cli, "and %zu more; --json lists them all\n",
                     route->n_transfers - SHOWN_TRANSFERS);
}

static void print_route(sp_cli *cli, const Shardplan__V1__RouteResponse *route)
{
    if (!route->n_steps) {
        sp_cli_print(cli, "Nothing to do: every rank has what it needs.\n");
        return;
    }
    print_steps(cli, route);
    if (route->n_transfers)
        print_transfers(cli, route);
    sp_cli_print(cli, "\nIn all: %s, %s\n", sp_bytes_text(sp_cli_arena(cli), route->bytes),
                 sp_seconds_text(sp_cli_arena(cli), route->seconds));
}

static bool run_route(sp_cli *cli, sp_error *error)
{
    Shardplan__V1__RouteRequest request = SHARDPLAN__V1__ROUTE_REQUEST__INIT;
    if (!read_request(cli, &request, error))
        return false;
    const Shardplan__V1__RouteResponse *route =
        sp_cli_call(cli, "/shardplan.v1.Router/FindRoute", &request,
                    &shardplan__v1__route_response__descriptor, error);
    if (!route)
        return false;
    if (sp_cli_json(cli))
        write_route(sp_cli_arena(cli), sp_cli_json(cli), route);
    else
        print_route(cli, route);
    return true;
}

static const sp_option route_options[] = {
    {"shape", "SHAPE", "the tensor's sizes, as in 8x8", .required = true},
    {"dtype", "DTYPE", "its element type (default: float32)"},
    {"mesh", "MESH", "the devices that hold it, as in 2x4", .required = true},
    {"from", "LAYOUT", "its layout now, as in S0R", .required = true},
    {"to", "LAYOUT", "the layout wanted", .required = true},
    {"to-mesh", "MESH", "move it to these other processes, numbered from 0"},
    {"hosts", "LIST", "each process's host, as in 0,0,1,1; a box then crosses to a host once"},
    {"steps-only", NULL, "leave out the transfers"},
    {0},
};

const sp_command sp_router_commands[] = {
    {"route",
     "",
     "Show the steps and transfers that change a tensor's layout",
     run_route,
     route_options,
     {sp_cluster_options}},
    {0},
};
