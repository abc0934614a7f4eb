/* gRPC's health service. */
#include "daemon/server/frame.h"

#include "standard/health.pb-c.h"

#include <string.h>

#define STATUS(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name

static bool is_served(const sp_frame *frame, const char *service)
{
    const size_t length = strlen(service);
    for (int i = 0; i < frame->endpoint_count; i++) {
        const char *name = frame->endpoints[i].method->name + 1;
        if (strncmp(name, service, length) == 0 && name[length] == '/')
            return true;
    }
    return length == 0;
}

static void send_status(sp_request *request, bool known)
{
    Grpc__Health__V1__HealthCheckResponse response = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    response.status = !known                     ? STATUS(SERVICE_UNKNOWN)
                      : request->frame->draining ? STATUS(NOT_SERVING)
                                                 : STATUS(SERVING);
    sp_request_send(request, &response);
}

static bool check(sp_request *request, const void *message, sp_error *error)
{
    const Grpc__Health__V1__HealthCheckRequest *asked = message;
    if (!is_served(request->frame, asked->service))
        return sp_fail(error, SP_NOT_FOUND, "there is no service '%.200s'", asked->service);
    send_status(request, true);
    return true;
}

static bool watch(sp_request *request, const void *message, sp_error *error)
{
    (void)error;
    const Grpc__Health__V1__HealthCheckRequest *asked = message;
    const bool known = is_served(request->frame, asked->service);
    send_status(request, known);
    if (known)
        sp_chain_append(&request->frame->health_watches, &request->waiting);
    return true;
}

static void end_watch(sp_request *request)
{
    sp_chain_remove(&request->waiting);
}

void sp_health_announce(sp_frame *frame)
{
    SP_FOR_EACH (link, &frame->health_watches)
        send_status(SP_MEMBER(link, sp_request, waiting), true);
}

static const sp_method methods[] = {
    {"/grpc.health.v1.Health/Check", &grpc__health__v1__health_check_request__descriptor, check,
     SP_RIGHT_NONE, SP_LANE_LOOP},
    {"/grpc.health.v1.Health/Watch", &grpc__health__v1__health_check_request__descriptor, watch,
     SP_RIGHT_NONE, SP_LANE_LOOP, SP_SERVER_STREAM, .closed = end_watch},
    {0},
};

const sp_service sp_health_service = {.methods = methods};
