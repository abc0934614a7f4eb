/* A line that names a method, then its request in binary or JSON. The real handler answers it. */
#include "daemon/server/frame.h"
#include "proto/json.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>
#include <unistd.h>

enum { PATIENCE_TICKS = 10, TICK_MICROSECONDS = 100000 };

static sp_frame frame;
static sp_request request;
static atomic_int ticks;

/* A long search is no fault, but one that cannot be cancelled is: libFuzzer then times out. */
static void *cancel_long_requests(void *unused)
{
    while (usleep(TICK_MICROSECONDS), true)
        if (++ticks > PATIENCE_TICKS)
            request.cancelled = true;
    return unused;
}

static void start_frame(sp_error *error)
{
    static uv_loop_t loop;
    uv_loop_init(&loop);
    sp_mailbox_open(&frame.mailbox, &loop);
    sp_log_set_level(SP_LOG_ERROR);
    frame.metrics = sp_metrics_create();
    /* A path that cannot exist, and no room: no input sees what another left. */
    frame.cache = sp_cache_open("/dev/null/cache.db", 0, error);
    frame.solve = sp_pool_create(&frame.mailbox, &(sp_pool_options){"solve", 1}, error);
    FUZZ_CHECK(frame.cache && frame.solve);
    pthread_create(&(pthread_t){0}, NULL, cancel_long_requests, NULL);
}

static const sp_method *find_method(const char *name)
{
    for (int i = 0; sp_services[i]; i++)
        for (const sp_method *method = sp_services[i]->methods; method->name; method++)
            if (method->lane != SP_LANE_LOOP && strcmp(strrchr(method->name, '.') + 1, name) == 0)
                return method;
    return NULL;
}

static void run_request(sp_arena *arena, const sp_method *method, sp_bytes payload)
{
    const sp_endpoint endpoint = {method};
    ticks = 0;
    request = (sp_request){&frame, &endpoint, arena, sp_packet_of_parts(&payload, 1)};
    request.lane = method->lane;
    request.memory_limit = INT32_MAX;
    while (request.stage != SP_STAGE_DONE)
        sp_request_run(&request);
    uv_run(frame.mailbox.wake.loop, UV_RUN_NOWAIT);
    /* The verifier's verdict on the planner's own work. */
    if (request.status.code == SP_INTERNAL)
        fprintf(stderr, "%s\n", request.status.message);
    FUZZ_CHECK(request.status.code != SP_INTERNAL);
    sp_request_release_packets(&request);
}

void fuzz_one(sp_arena *arena, sp_bytes input, sp_error *error)
{
    if (!frame.cache)
        start_frame(error);
    const char *text = input.data;
    const size_t line = strcspn(text, "\n");
    const sp_method *method = find_method(sp_strndup(arena, text, line));
    if (!method || line == input.length)
        return;
    sp_bytes payload = {text + line + 1, input.length - line - 1};
    if (text[line + 1] == '{') {
        const void *message = sp_message_from_json(arena, method->request_type, payload, error);
        if (!message)
            return;
        payload = sp_message_pack(arena, message);
    }
    run_request(arena, method, payload);
}
