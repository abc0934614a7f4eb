/* How an area of the daemon serves its RPCs.
 *
 * The frame checks rights, unpacks the request (its strings are then valid UTF-8), and runs the
 * handler under sp_guard with a capped arena. A handler sends its answer and returns true, or
 * returns false and the error becomes the call's status. */
#pragma once

#include "base/stop.h"
#include "proto/message.h"
#include "proto/packet.h"
#include "store/blob.h"

#include <uv.h>

typedef struct sp_request sp_request;
typedef struct sp_cache sp_cache;
struct Shardplan__V1__StatusResponse;

typedef enum sp_right {
    SP_RIGHT_PLAN,    /* ask for plans, analyses and status */
    SP_RIGHT_CACHE,   /* change the cache */
    SP_RIGHT_JOBS,    /* run transfer jobs */
    SP_RIGHT_WORKERS, /* register a worker */
    SP_RIGHT_NONE,    /* open to whoever can connect */
} sp_right;

/* Where a handler runs. */
typedef enum sp_lane {
    SP_LANE_FRONT, /* a pool for milliseconds of work: checks, keys, cache hits */
    SP_LANE_SOLVE, /* a pool for searches */
    SP_LANE_LOOP,  /* the loop's own thread, which owns the area's state: never block */
    SP_LANE_BULK,  /* a pool for other long work, and for the front lane's long messages */
} sp_lane;

typedef enum sp_streaming { SP_UNARY, SP_SERVER_STREAM, SP_BIDI_STREAM } sp_streaming;

typedef struct sp_method {
    const char *name; /* "/shardplan.v1.Planner/MakePlan" */
    const ProtobufCMessageDescriptor *request_type;
    bool (*handle)(sp_request *request, const void *message, sp_error *error);
    sp_right right;
    sp_lane lane;
    sp_streaming streaming;
    /* The answer depends on the request alone, so calls in flight with the very same bytes share
     * one run of the handler. A thousand ranks then cost what one does. */
    bool pure;
    /* Loop lane only. With this set, the call stays open after `handle` returns true, until
     * sp_request_finish or until the peer leaves. It runs once, last, never from inside a function
     * below, and only if `handle` has run. A bidi stream needs it: there `handle` runs for each
     * message, the arena is emptied after each, and the call ends when the peer stops sending. */
    void (*closed)(sp_request *request);
    /* `handle` gets a `const sp_bytes *`, unchecked and alive as long as the request. */
    bool packed;
    /* Turns the message into what `handle` gets, or NULL. It runs where the message is unpacked,
     * which for a long one is off the loop. */
    void *(*prepare)(sp_arena *arena, const void *message, sp_error *error);
} sp_method;

/* Each area defines one. The hooks are optional, and run on the loop. */
typedef struct sp_service {
    const sp_method *methods; /* ends with {0} */
    /* Returns the area's state, or NULL on failure. */
    void *(*start)(uv_loop_t *loop, sp_error *error);
    /* Every call has closed by now. Close handles and free the state. */
    void (*stop)(void *state);
    /* Adds the area's part to `status`, and through it to the metrics. */
    void (*report)(void *state, sp_arena *arena, struct Shardplan__V1__StatusResponse *status);
} sp_service;

sp_arena *sp_request_arena(sp_request *request);
/* Cancelled once nobody waits for the result. It has no deadline: copy it and set your own. */
sp_stop sp_request_stop(const sp_request *request);
/* How many threads a search may use. */
int sp_request_threads(const sp_request *request);
/* Since the call arrived. */
double sp_request_seconds(const sp_request *request);
/* For logs and for telling callers apart: "uid 1000", "token ci", "certificate node7". */
const char *sp_request_peer(const sp_request *request);
/* "unix:PATH" of the socket called, if the caller is the daemon's own user; otherwise NULL. */
const char *sp_request_owner_address(const sp_request *request);
/* What the area's `start` returned. */
void *sp_request_state(const sp_request *request);
/* A pointer that the handler may keep with the call; it starts NULL. */
void **sp_request_slot(sp_request *request);
/* See cache.h. Most handlers need only sp_request_cached. */
sp_cache *sp_request_cache(const sp_request *request);

/* Counts the time since the last mark, or since the handler began, to `phase` (a literal such as
 * "signature" or "verify") in the latency metrics. */
void sp_request_mark(sp_request *request, const char *phase);

/* Sends the answer, or a stream's next message. It is copied, and these never unwind. */
void sp_request_send(sp_request *request, const void *message);
/* The same for one message given as packed parts, to be concatenated. */
void sp_request_send_packed(sp_request *request, const sp_bytes *parts, int count);
/* The same without a copy, for a message that several calls get. NULL counts as no memory. */
void sp_request_send_packet(sp_request *request, sp_packet *packet);
/* Safe from any thread of a search. Goes to every streaming call that waits for this result, and
 * is dropped for unary calls and for peers that read slowly. */
void sp_request_progress(sp_request *request, const void *message);
/* Ends a call whose method has `closed`. NULL for OK. */
void sp_request_finish(sp_request *request, const sp_error *status);

/* The rest of a handler, for when it knows how long that will take. */
typedef struct sp_continuation {
    sp_lane lane; /* not the loop */
    bool (*run)(sp_request *request, const void *context, sp_error *error);
    const void *context; /* in the request's arena */
    double seconds;      /* a guess, by which short work passes long work; 0 if there is none */
    double start_by;     /* as in sp_computation */
} sp_continuation;

/* Ends a handler that is not on the loop: `return sp_request_continue(request, &rest, error);`. */
bool sp_request_continue(sp_request *request, const sp_continuation *rest, sp_error *error);

/* Long work for a method that has `closed`, one piece at a time. `run` has the request's arena to
 * itself on the bulk lane. Then `done` runs on the loop, unless the call has closed meanwhile. */
typedef struct sp_errand {
    bool (*run)(void *context, sp_error *error);
    void (*done)(void *context, const sp_error *status);
    void *context;
    double seconds; /* as in sp_continuation */
} sp_errand;

void sp_request_send_on_errand(sp_request *request, const sp_errand *errand);

/* What `compute` makes, in the request's arena. */
typedef struct sp_result {
    sp_bytes contents;
    const char *summary; /* one line for `cache list` */
    bool provisional;    /* cut short: for those who wait now, but never stored */
} sp_result;

typedef struct sp_computation {
    sp_blob_kind kind;
    sp_digest key;
    /* What shapes a result without being in its key, such as a time limit: requests in flight
     * share a computation only if they agree on it. */
    double variant;
    bool no_cache; /* neither read, write nor share */
    /* Runs on the solve lane, for one of the equal requests in flight. If it fails, the others
     * try for themselves, so that no caller sees another's names in an error. */
    bool (*compute)(sp_request *request, void *context, sp_result *result, sp_error *error);
    /* Runs for every request, which answers in its own names. `contents` lives as long as the
     * request. `cached` is false for the request that computed it. On SP_DAMAGED, an entry from
     * the cache is dropped and computed again. It may itself end in sp_request_cached. */
    bool (*answer)(sp_request *request, void *context, sp_bytes contents, bool cached,
                   sp_error *error);
    void *context; /* in the request's arena */
    /* On sp_now's clock, or 0. From then on it does not wait for the searches ahead of it, so
     * `compute` must end soon after. */
    double start_by;
    double seconds; /* as in sp_continuation */
} sp_computation;

/* Ends a handler of the front lane: `return sp_request_cached(request, &computation);`.
 * The frame then answers from the cache, or computes, commits and answers. Waiting holds no
 * thread, and a failed write never fails the answer. Meta is written behind, in batches. */
bool sp_request_cached(sp_request *request, const sp_computation *computation);
