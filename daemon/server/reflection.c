/* gRPC's reflection service, over the schema that the build embeds. */
#include "daemon/server/frame.h"

#include "standard/outline.pb-c.h"
#include "standard/reflection.pb-c.h"

#include <string.h>

extern const unsigned char sp_schema[];
extern const unsigned sp_schema_length;

/* Answers are large beside the questions, so a caller that never reads them is cut off. */
enum { MAX_UNREAD_ANSWERS = 64 };

typedef Grpc__Reflection__V1__ServerReflectionResponse response_message;
#define ASKS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##name
#define ANSWERS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##name

typedef struct schema {
    sp_arena *arena; /* holds this struct */
    const Outline__FileSet *packed;
    Outline__File **files;
} schema;

static bool read_schema(void *context, sp_error *error)
{
    schema *all = context;
    all->packed = sp_message_unpack(all->arena, &outline__file_set__descriptor,
                                    (sp_bytes){sp_schema, sp_schema_length}, error);
    if (!all->packed)
        return false;
    all->files = SP_NEW(all->arena, Outline__File *, all->packed->n_files);
    for (size_t i = 0; i < all->packed->n_files; i++) {
        const sp_bytes file = {all->packed->files[i].data, all->packed->files[i].len};
        if (!(all->files[i] =
                  sp_message_unpack(all->arena, &outline__file__descriptor, file, error)))
            return false;
    }
    return true;
}

static void *start(uv_loop_t *loop, sp_error *error)
{
    (void)loop;
    sp_arena *arena = sp_arena_create(0);
    schema *all = arena ? sp_try_alloc(arena, 1, sizeof *all) : NULL;
    if (all)
        all->arena = arena;
    if (all ? sp_guard(read_schema, all, error) : sp_fail_no_memory(error))
        return all;
    sp_arena_destroy(arena);
    return NULL;
}

static void stop(void *state)
{
    sp_arena_destroy(((schema *)state)->arena);
}

/* What follows "NAME." in `symbol`, "" if it is just the name, or NULL. */
static const char *after_scope(const char *symbol, const char *name)
{
    const size_t length = strlen(name);
    if (strncmp(symbol, name, length) != 0 || (symbol[length] && symbol[length] != '.'))
        return NULL;
    return symbol + length + (symbol[length] != '\0');
}

static bool is_among(const char *symbol, Outline__Named *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (after_scope(symbol, names[i]->name))
            return true;
    return false;
}

static bool defines(const Outline__File *file, const char *symbol)
{
    const char *name = after_scope(symbol, file->package);
    return name && (is_among(name, file->messages, file->n_messages) ||
                    is_among(name, file->enums, file->n_enums) ||
                    is_among(name, file->services, file->n_services));
}

/* The file, then what it imports. */
static void add_file(const schema *all, const char *name, bool *added,
                     Grpc__Reflection__V1__FileDescriptorResponse *found)
{
    for (size_t i = 0; i < all->packed->n_files; i++) {
        if (added[i] || strcmp(all->files[i]->name, name) != 0)
            continue;
        added[i] = true;
        found->file_descriptor_proto[found->n_file_descriptor_proto++] = all->packed->files[i];
        for (size_t at = 0; at < all->files[i]->n_imports; at++)
            add_file(all, all->files[i]->imports[at], added, found);
    }
}

static void answer_not_found(sp_arena *arena, response_message *response)
{
    response->message_response_case = ANSWERS(ERROR_RESPONSE);
    response->error_response =
        sp_message_new(arena, &grpc__reflection__v1__error_response__descriptor);
    response->error_response->error_code = SP_NOT_FOUND;
    response->error_response->error_message = "the schema has no such file, symbol or extension";
}

static void answer_file(sp_arena *arena, const schema *all, const char *name,
                        response_message *response)
{
    Grpc__Reflection__V1__FileDescriptorResponse *found =
        sp_message_new(arena, &grpc__reflection__v1__file_descriptor_response__descriptor);
    found->file_descriptor_proto = SP_NEW(arena, ProtobufCBinaryData, all->packed->n_files);
    add_file(all, name, SP_NEW(arena, bool, all->packed->n_files), found);
    response->message_response_case = ANSWERS(FILE_DESCRIPTOR_RESPONSE);
    response->file_descriptor_response = found;
    if (!found->n_file_descriptor_proto)
        answer_not_found(arena, response);
}

static const char *file_defining(const schema *all, const char *symbol)
{
    for (size_t i = 0; i < all->packed->n_files; i++)
        if (defines(all->files[i], symbol))
            return all->files[i]->name;
    return "";
}

static void answer_services(sp_arena *arena, const schema *all, response_message *response)
{
    SP_LIST(Grpc__Reflection__V1__ServiceResponse *) services = {0};
    for (size_t i = 0; i < all->packed->n_files; i++)
        for (size_t at = 0; at < all->files[i]->n_services; at++) {
            Grpc__Reflection__V1__ServiceResponse *service =
                sp_message_new(arena, &grpc__reflection__v1__service_response__descriptor);
            service->name = sp_format(arena, "%s.%s", all->files[i]->package,
                                      all->files[i]->services[at]->name);
            *SP_PUSH(arena, &services) = service;
        }
    response->message_response_case = ANSWERS(LIST_SERVICES_RESPONSE);
    response->list_services_response =
        sp_message_new(arena, &grpc__reflection__v1__list_service_response__descriptor);
    response->list_services_response->service = services.items;
    response->list_services_response->n_service = (size_t)services.count;
}

static bool reflect(sp_request *request, const void *message, sp_error *error)
{
    const schema *all = sp_request_state(request);
    const sp_server_call *call = SP_MEMBER(sp_chain_first(&request->calls), sp_server_call, link);
    if (sp_rpc_backlog(call->rpc) > MAX_UNREAD_ANSWERS)
        return sp_fail(error, SP_TOO_LARGE, "read the answers before you ask more");
    Grpc__Reflection__V1__ServerReflectionRequest *asked = (void *)message;
    response_message response = GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__INIT;
    response.valid_host = asked->host;
    response.original_request = asked;
    if (asked->message_request_case == ASKS(LIST_SERVICES))
        answer_services(request->arena, all, &response);
    else if (asked->message_request_case == ASKS(FILE_BY_FILENAME))
        answer_file(request->arena, all, asked->file_by_filename, &response);
    else if (asked->message_request_case == ASKS(FILE_CONTAINING_SYMBOL))
        answer_file(request->arena, all, file_defining(all, asked->file_containing_symbol),
                    &response);
    else
        answer_not_found(request->arena, &response);
    sp_request_send(request, &response);
    return true;
}

static void closed(sp_request *request)
{
    (void)request;
}

#define METHOD(version)                                                                            \
    {                                                                                              \
        "/grpc.reflection." version ".ServerReflection/ServerReflectionInfo",                      \
            &grpc__reflection__v1__server_reflection_request__descriptor, reflect, SP_RIGHT_PLAN,  \
            SP_LANE_LOOP, SP_BIDI_STREAM, .closed = closed                                         \
    }

static const sp_method methods[] = {METHOD("v1"), METHOD("v1alpha"), {0}};

const sp_service sp_reflection_service = {.methods = methods, .start = start, .stop = stop};
