/* What the files of the daemon's frame share. Areas see only service.h.
 *
 * A call is one RPC. A request is one run of a handler, on behalf of one call or of several equal
 * ones. It belongs to the loop, except while a pool runs its task. */
#pragma once

#include "daemon/server/cache_control.h"
#include "daemon/server/config.h"
#include "daemon/server/metrics.h"
#include "daemon/server/pool.h"

enum {
    SP_MAX_METHODS = 64,
    SP_MAX_SERVICES = 16,
    SP_REQUEST_BUCKETS = 1024,
    SP_CONNECTION_BUCKETS = 1 << 14
};

/* A method as it is served. */
typedef struct sp_endpoint {
    const sp_method *method;
    void *state;
} sp_endpoint;

/* Answers that are made and not yet read. While they fill their room, no more are made. */
typedef struct sp_outbox {
    atomic_int_fast64_t bytes, limit_bytes;
    uv_timer_t timer;
    int64_t bytes_before;
    double stuck_since; /* since when it is full and nobody reads; 0 if it is not full */
    double last_drop;
    uint64_t dropped_calls;
} sp_outbox;

typedef struct sp_frame {
    const sp_config *config; /* for the loop alone, since a reload replaces it */
    const char *database;    /* its path */
    sp_cache *cache;
    sp_metrics *metrics;
    sp_mailbox mailbox;
    sp_pool *front, *bulk, *solve;
    sp_pool *overdue; /* for searches that could wait in the queue no longer */
    uv_timer_t next_deadline;
    int cores;

    const sp_service *services[SP_MAX_SERVICES];
    void *states[SP_MAX_SERVICES];
    sp_endpoint endpoints[SP_MAX_METHODS];
    int service_count, endpoint_count;

    sp_chain joinable[SP_REQUEST_BUCKETS]; /* requests of pure methods, by their bytes */
    sp_chain computing;                    /* requests whose computation others may wait for */
    sp_chain timed;                        /* searches that must start by some time */
    sp_chain health_watches;
    sp_chain open; /* the calls, oldest first */
    int calls_by_connection[SP_CONNECTION_BUCKETS];
    sp_outbox outbox;
    int searches;                  /* on the solve lane, running or queued */
    int open_calls, working_calls; /* the latter leaves out standing streams */
    int live_requests;
    int64_t waiting_bytes; /* held by requests */
    uint64_t calls, refused_calls, cancelled_solves;
    double started, last_active;
    bool draining;

    /* Runs whenever a call or a request has gone. */
    void (*quieter)(struct sp_frame *frame);
} sp_frame;

typedef struct sp_server_call {
    sp_frame *frame;
    sp_rpc *rpc;
    const sp_endpoint *endpoint;
    sp_request *request; /* NULL before the first message, and after the answer */
    sp_chain link;       /* among the request's calls */
    sp_chain open;       /* among the frame's */
    uint64_t id;
    double arrived;
    int *calls_of_connection;
    bool finished;
    sp_peer peer;
} sp_server_call;

/* What a request does next. */
typedef enum sp_stage {
    SP_STAGE_HANDLE,
    SP_STAGE_COMPUTE,
    SP_STAGE_ANSWER,
    SP_STAGE_CONTINUE,
    SP_STAGE_UNPACK, /* a long message for the loop */
    SP_STAGE_ERRAND,
    SP_STAGE_DONE,
} sp_stage;

struct sp_request {
    sp_frame *frame;
    const sp_endpoint *endpoint;
    sp_arena *arena;
    sp_packet *message;
    uint64_t hash; /* of the message */
    double arrived, marked;
    sp_peer peer;
    void *slot;
    atomic_bool cancelled;

    /* The loop's at all times. */
    sp_chain calls, joinable, computing, timed;
    sp_chain waiters, waiting; /* those that wait for this one's computation; its link as one */
    sp_request *leader;        /* whom it waits for */
    sp_digest shared_key;      /* what it computes, while others may wait for that */
    double shared_variant, start_by;
    sp_pool *pool; /* that has its task */
    int64_t counted_bytes;
    uv_work_t disposal;
    bool is_handling, errand_is_due; /* an errand waits for the handler to return */

    /* The task's while a pool has it. */
    sp_task task;
    sp_stage stage;
    sp_lane lane;
    int64_t memory_limit;
    const void *unpacked;
    sp_continuation continuation;
    sp_errand errand;
    sp_error status;
    sp_packet *answer; /* of a unary call */
    sp_computation computation;
    struct {
        sp_packet *contents;
        double seconds;
        bool is_own, provisional;
    } result;
    SP_LIST(sp_packet *) held; /* earlier results, which answers may still point into */
    bool has_result, has_handled, met_damage;
    sp_code lost_message; /* why one could not be sent */
};

/* call.c */
void sp_server_call_accept(void *context, sp_rpc *rpc, const sp_rpc_caller *caller);
/* Sends `answer`, if there is one, and the status. */
void sp_server_call_finish(sp_server_call *call, sp_packet *answer, const sp_error *status);

/* Workers' streams and health watches never end by themselves. */
bool sp_method_is_standing(const sp_method *method);

/* outbox.c */
void sp_outbox_open(sp_frame *frame, uv_loop_t *loop);
/* From any thread. */
bool sp_outbox_holds_back(const void *outbox, const sp_task *task);
/* On the loop, after answers were made or read: resumes the pools, or drops stalled calls. */
void sp_outbox_check(sp_frame *frame);

/* schedule.c: on the loop */
/* Tasks of at most this length have a thread of the bulk lane to themselves. */
#define SP_BULK_EXPRESS_SECONDS 0.02
void sp_schedule_message(sp_server_call *call, sp_packet *message);
/* The call has closed. */
void sp_schedule_departure(sp_server_call *call);
/* Sends a stream's message to the request's calls. */
void sp_schedule_deliver(sp_request *request, sp_packet *packet, bool is_progress);

/* request.c: on the thread of the request's lane. Runs its stage, and sets the next. */
void sp_request_run(sp_request *request);
void sp_request_release_packets(sp_request *request);

/* services.c. It ends with NULL. */
extern const sp_service *const sp_services[];

/* health.c: tells the watchers that a drain has begun. */
void sp_health_announce(sp_frame *frame);

/* admin.c */
struct Shardplan__V1__StatusResponse *sp_frame_status(sp_frame *frame, sp_arena *arena);
