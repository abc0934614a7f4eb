/* Bounds the answers that callers have not read. A slow reader only slows the making of answers,
 * and a call is dropped only if it has stalled. */
#include "daemon/server/frame.h"

enum { FULL_TICK_MS = 5, QUIET_TICK_MS = 5000, NOTICED_BYTES = 64 << 10 };

/* How long a full outbox waits for anyone to read: at first, and soon after a drop. */
static const double PATIENCE_SECONDS = 2, SHORT_PATIENCE_SECONDS = 0.1;
/* With room to spare, a message gets this long, and what it takes at this rate. */
static const double STALL_SECONDS = 30, SLOWEST_BYTES_PER_SECOND = 1e6;

void sp_outbox_open(sp_frame *frame, uv_loop_t *loop)
{
    frame->outbox.limit_bytes = frame->config->queue_memory;
    uv_timer_init(loop, &frame->outbox.timer);
}

/* The last quarter is for modest callers, so that one flood does not hold up their hits. */
static bool is_full(const sp_outbox *box)
{
    return box->bytes > box->limit_bytes / 4 * 3;
}

bool sp_outbox_holds_back(const void *outbox, const sp_task *task)
{
    const sp_outbox *box = outbox;
    return task->is_modest ? box->bytes > box->limit_bytes : is_full(box);
}

static bool anyone_waits(const sp_frame *frame)
{
    return sp_pool_load_of(frame->front).queued || sp_pool_load_of(frame->bulk).queued;
}

static void resume(const sp_frame *frame)
{
    sp_pool_resume(frame->front);
    sp_pool_resume(frame->bulk);
}

static void drop_stalled(sp_frame *frame, double seconds, double seconds_per_byte)
{
    static const sp_error status = {
        SP_EXHAUSTED, "the answer was not read in time, and is dropped (queue-memory)"};
    const double now = sp_now();
    int dropped = 0;
    SP_FOR_EACH (link, &frame->open) {
        sp_rpc *rpc = SP_MEMBER(link, sp_server_call, open)->rpc;
        double since;
        const sp_packet *unread = sp_rpc_unread(rpc, &since);
        if (unread && now - since >= seconds + seconds_per_byte * (double)unread->length) {
            sp_rpc_drop(rpc, &status);
            dropped++;
        }
    }
    if (!dropped)
        return;
    frame->outbox.dropped_calls += (uint64_t)dropped;
    frame->outbox.last_drop = now;
    sp_log(SP_LOG_WARNING, "dropped %d calls whose answers were not read", dropped);
}

static void tick(uv_timer_t *timer)
{
    sp_frame *frame = SP_MEMBER(timer, sp_frame, outbox.timer);
    sp_outbox *box = &frame->outbox;
    const double now = sp_now();
    const int64_t bytes = box->bytes;
    if (box->stuck_since > 0 && bytes <= box->bytes_before - NOTICED_BYTES)
        box->stuck_since = now;
    box->bytes_before = bytes;
    const double patience = box->last_drop > 0 && now - box->last_drop < PATIENCE_SECONDS
                                ? SHORT_PATIENCE_SECONDS
                                : PATIENCE_SECONDS;
    if (box->stuck_since > 0 && now - box->stuck_since >= patience && is_full(box) &&
        anyone_waits(frame))
        drop_stalled(frame, patience, 0);
    else
        drop_stalled(frame, STALL_SECONDS, 1 / SLOWEST_BYTES_PER_SECOND);
    if (box->bytes <= box->limit_bytes)
        resume(frame); /* for modest callers */
    sp_outbox_check(frame);
}

void sp_outbox_check(sp_frame *frame)
{
    sp_outbox *box = &frame->outbox;
    const bool is_ticking = uv_is_active((uv_handle_t *)&box->timer);
    const bool full = is_full(box), was_full = box->stuck_since > 0;
    if (full ? !was_full || !is_ticking : box->bytes && !is_ticking)
        uv_timer_start(&box->timer, tick, full ? FULL_TICK_MS : QUIET_TICK_MS, 0);
    if (full != was_full)
        box->stuck_since = full ? sp_now() : 0;
    if (!full)
        resume(frame);
}
