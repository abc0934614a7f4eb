#include "client/lib/shardplan.h"

#include "base/intern.h"
#include "base/suggest.h"
#include "client/lib/graph/graph_file.h"
#include "client/lib/private_daemon.h"
#include "proto/channel.h"
#include "proto/json.h"
#include "proto/schema.h"
#include "shardplan/v1/planner.pb-c.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct shardplan_client {
    sp_channel *named; /* NULL for the private daemon, which may come and go between calls */
};

struct shardplan_plan {
    sp_arena *arena; /* holds this struct */
    const Shardplan__V1__PlanResponse *response;
    sp_intern_table layouts; /* by name */
};

/* One of the library's functions at work. */
typedef struct job {
    const shardplan_client *client;
    const char *subject, *request; /* the graph's path or the method, and the JSON */
    const void *message;
    sp_arena *scratch, *kept;
    sp_channel *opened;
    void *result;
} job;

static void *run(job *work, bool (*body)(void *, sp_error *), shardplan_error *out)
{
    sp_error error;
    work->scratch = sp_arena_create(0);
    const bool done = work->scratch ? sp_guard(body, work, &error) : sp_fail_no_memory(&error);
    sp_channel_close(work->opened);
    sp_arena_destroy(work->scratch);
    if (done)
        return work->result;
    sp_arena_destroy(work->kept);
    if (out) {
        out->code = (int)error.code;
        snprintf(out->message, sizeof out->message, "%s", error.message);
    }
    return NULL;
}

static bool connect_client(void *context, sp_error *error)
{
    job *work = context;
    const char *address = sp_named_server(work->subject);
    if (address && !(work->opened = sp_channel_open(address, error)))
        return false;
    shardplan_client *client = work->result = malloc(sizeof *client);
    if (!client)
        return sp_fail_no_memory(error);
    client->named = work->opened;
    work->opened = NULL;
    return true;
}

shardplan_client *shardplan_connect(const char *server, shardplan_error *error)
{
    return run(&(job){.subject = server}, connect_client, error);
}

void shardplan_disconnect(shardplan_client *client)
{
    if (client)
        sp_channel_close(client->named);
    free(client);
}

static void *call(job *work, sp_arena *arena, const char *method, const void *request,
                  const ProtobufCMessageDescriptor *response_type, sp_error *error)
{
    if (!work->client->named) {
        const char *address = sp_private_daemon_start(work->scratch, error);
        if (!address || !(work->opened = sp_channel_open(address, error)))
            return NULL;
    }
    return sp_channel_call(work->opened ? work->opened : work->client->named, arena, method,
                           request, response_type, error);
}

static void *read_request(const job *work, const ProtobufCMessageDescriptor *type, sp_error *error)
{
    if (!work->client || !work->subject) {
        sp_error_set(error, SP_INVALID, "the client, the path or the method is NULL");
        return NULL;
    }
    const char *text = work->request ? work->request : "{}";
    void *request =
        sp_message_from_json(work->scratch, type, (sp_bytes){text, strlen(text)}, error);
    if (!request)
        sp_error_prefix(error, "the request");
    return request;
}

static void name_layout(shardplan_plan *plan, const char *name, char *layout)
{
    if (*name)
        *sp_intern_value(&plan->layouts, name, strlen(name)) = layout;
}

static char *layout_of_tensor(const Shardplan__V1__Plan *plan, size_t tensor)
{
    const bool known = tensor < plan->n_tensors && plan->tensors[tensor] < plan->n_types;
    return known ? plan->types[plan->tensors[tensor]]->layout : NULL;
}

static void index_layouts(shardplan_plan *plan)
{
    const Shardplan__V1__Plan *message = plan->response->plan;
    const Shardplan__V1__PlanNames *names = message->names;
    for (size_t i = 0; i < names->n_unused; i++) {
        char *layout = names->unused[i]->type ? names->unused[i]->type->layout : NULL;
        name_layout(plan, names->unused[i]->name, layout);
        name_layout(plan, names->unused[i]->target, layout);
    }
    for (size_t i = 0; i < names->n_others; i++) {
        char *layout = layout_of_tensor(message, names->others[i]->tensor);
        name_layout(plan, names->others[i]->name, layout);
        name_layout(plan, names->others[i]->target, layout);
    }
    for (size_t i = 0; i < names->n_tensors; i++)
        name_layout(plan, names->tensors[i], layout_of_tensor(message, i));
    for (size_t i = 0; i < names->n_targets; i++)
        name_layout(plan, names->targets[i], layout_of_tensor(message, i));
}

static bool make_plan(void *context, sp_error *error)
{
    job *work = context;
    Shardplan__V1__PlanRequest *request =
        read_request(work, &shardplan__v1__plan_request__descriptor, error);
    if (!request || !(request->graph = sp_graph_file_load(work->scratch, work->subject, error)))
        return false;
    if (!(work->kept = sp_arena_create(0)))
        return sp_fail_no_memory(error);
    shardplan_plan *plan = work->result = SP_NEW(work->kept, shardplan_plan, 1);
    plan->arena = plan->layouts.arena = work->kept;
    plan->response = call(work, work->kept, "/shardplan.v1.Planner/MakePlan", request,
                          &shardplan__v1__plan_response__descriptor, error);
    if (!plan->response)
        return false;
    if (!plan->response->plan || !plan->response->plan->names)
        return sp_fail(error, SP_INTERNAL, "the daemon's answer holds no plan");
    index_layouts(plan);
    return true;
}

shardplan_plan *shardplan_make_plan(shardplan_client *client, const char *graph_path,
                                    const char *request, shardplan_error *error)
{
    return run(&(job){client, graph_path, request}, make_plan, error);
}

void shardplan_plan_free(shardplan_plan *plan)
{
    if (plan)
        sp_arena_destroy(plan->arena);
}

const char *shardplan_plan_key(const shardplan_plan *plan)
{
    return plan->response->plan->key;
}

bool shardplan_plan_cached(const shardplan_plan *plan)
{
    return plan->response->cached;
}

double shardplan_plan_step_seconds(const shardplan_plan *plan)
{
    return plan->response->plan->step_seconds;
}

int64_t shardplan_plan_peak_bytes(const shardplan_plan *plan)
{
    return plan->response->plan->peak_bytes;
}

const char *shardplan_plan_layout(const shardplan_plan *plan, const char *name)
{
    const int found = sp_intern_find(&plan->layouts, name, strlen(name));
    return found < 0 ? NULL : plan->layouts.keys.items[found].value;
}

static bool write_json(void *context, sp_error *error)
{
    job *work = context;
    sp_json *json = sp_json_create(work->scratch, false);
    sp_json_message(json, NULL, work->message, SP_WRITE_DEFAULTS);
    work->result = strdup(sp_json_text(json));
    return work->result || sp_fail_no_memory(error);
}

char *shardplan_plan_json(const shardplan_plan *plan, shardplan_error *error)
{
    return run(&(job){.message = plan->response}, write_json, error);
}

static const ProtobufCMethodDescriptor *find_method(const job *work, sp_error *error)
{
    const ProtobufCServiceDescriptor *const *services = sp_schema_services;
    sp_suggestion suggestion = {work->subject ? work->subject : ""};
    for (int i = 0; services[i]; i++)
        for (unsigned at = 0; at < services[i]->n_methods; at++) {
            const ProtobufCMethodDescriptor *method = &services[i]->methods[at];
            const char *name =
                sp_format(work->scratch, "%s/%s", services[i]->short_name, method->name);
            if (strcmp(name, suggestion.typed) == 0)
                return method;
            sp_suggestion_offer(&suggestion, name);
        }
    sp_error_set(error, SP_INVALID, "unknown method '%.200s'%s", suggestion.typed,
                 sp_suggestion_text(work->scratch, &suggestion));
    return NULL;
}

static bool call_by_name(void *context, sp_error *error)
{
    job *work = context;
    const ProtobufCMethodDescriptor *method = find_method(work, error);
    const void *request = method ? read_request(work, method->input, error) : NULL;
    if (!request)
        return false;
    work->message =
        call(work, work->scratch, sp_format(work->scratch, "/shardplan.v1.%s", work->subject),
             request, method->output, error);
    return work->message && write_json(work, error);
}

char *shardplan_call(shardplan_client *client, const char *method, const char *request,
                     shardplan_error *error)
{
    return run(&(job){client, method, request}, call_by_name, error);
}
