/* libshardplan: asks a shardplan daemon for plans.
 *
 * A function that can fail returns NULL and fills in `error`, unless that is NULL. A client and a
 * plan may be used by several threads at once, but a client does not survive fork(). The library
 * links gRPC, and so cannot share a process with Python's grpcio. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SHARDPLAN_API __attribute__((visibility("default")))

typedef struct shardplan_client shardplan_client;
typedef struct shardplan_plan shardplan_plan;

typedef struct shardplan_error {
    int code; /* a gRPC status code: 3 bad input, 9 nothing fits, 14 no daemon, ... */
    char message[1024];
} shardplan_error;

/* `server` is HOST:PORT or unix:PATH. With NULL it is $SHARDPLAN_SERVER, or else the user's private
 * daemon, which is started when it is needed. */
SHARDPLAN_API shardplan_client *shardplan_connect(const char *server, shardplan_error *error);
SHARDPLAN_API void shardplan_disconnect(shardplan_client *client);

/* Plans the graph in a file: a .pt2 archive, or a Graph message in binary or JSON. `request` is a
 * PlanRequest in JSON, without the graph: {"mesh": [2, 4], "options": {"memory_bytes": "40GiB"}} */
SHARDPLAN_API shardplan_plan *shardplan_make_plan(shardplan_client *client, const char *graph_path,
                                                  const char *request, shardplan_error *error);
SHARDPLAN_API void shardplan_plan_free(shardplan_plan *plan);

/* Strings live as long as the plan. */
SHARDPLAN_API const char *shardplan_plan_key(const shardplan_plan *plan);
SHARDPLAN_API bool shardplan_plan_cached(const shardplan_plan *plan);
SHARDPLAN_API double shardplan_plan_step_seconds(const shardplan_plan *plan);
SHARDPLAN_API int64_t shardplan_plan_peak_bytes(const shardplan_plan *plan);
/* "S0R", by a tensor's or a parameter's name; NULL if the graph has no such name. */
SHARDPLAN_API const char *shardplan_plan_layout(const shardplan_plan *plan, const char *name);
/* The whole PlanResponse. free() it. */
SHARDPLAN_API char *shardplan_plan_json(const shardplan_plan *plan, shardplan_error *error);

/* Any method, such as "Admin/GetStatus", with its request and response in JSON. Of a stream, the
 * last message is returned. free() the result. */
SHARDPLAN_API char *shardplan_call(shardplan_client *client, const char *method,
                                   const char *request, shardplan_error *error);

#ifdef __cplusplus
}
#endif
