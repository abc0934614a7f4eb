#include "gpu/worker/duty.h"

#include "base/utf8.h"

enum { HEARTBEAT_MS = 100 };

typedef Shardplan__V1__WorkerMessage worker_message;

static void send_message(const sp_duty *duty, Shardplan__V1__WorkerMessage__KindCase kind,
                         worker_message content)
{
    content.base = (worker_message)SHARDPLAN__V1__WORKER_MESSAGE__INIT.base;
    content.job = duty->job;
    content.kind_case = kind;
    duty->send(duty->context, &content);
}

static void send_progress(uv_timer_t *heartbeat)
{
    const sp_duty *duty = heartbeat->data;
    const bool has_share =
        (duty->stage == SP_DUTY_RUNNING || duty->stage == SP_DUTY_WAITING) && duty->share;
    send_message(duty, SHARDPLAN__V1__WORKER_MESSAGE__KIND_DONE_BYTES,
                 (worker_message){.done_bytes = has_share ? sp_share_done_bytes(duty->share) : 0});
}

static void send_ready(const sp_duty *duty)
{
    const sp_bytes address = sp_share_address(duty->share);
    Shardplan__V1__WorkerMessage__Ready ready = SHARDPLAN__V1__WORKER_MESSAGE__READY__INIT;
    ready.address = (ProtobufCBinaryData){address.length, (uint8_t *)address.data};
    send_message(duty, SHARDPLAN__V1__WORKER_MESSAGE__KIND_READY,
                 (worker_message){.ready = &ready});
}

static void send_result(const sp_duty *duty)
{
    char text[sizeof duty->outcome.message];
    sp_printable_into(text, sizeof text, duty->outcome.message);
    Shardplan__V1__WorkerMessage__Result result = SHARDPLAN__V1__WORKER_MESSAGE__RESULT__INIT;
    result.code = duty->outcome.code;
    result.message = text;
    send_message(duty, SHARDPLAN__V1__WORKER_MESSAGE__KIND_RESULT,
                 (worker_message){.result = &result});
}

static bool open_share(void *context, sp_error *error)
{
    sp_duty *duty = context;
    duty->share = sp_share_open(duty->assignment_arena, duty->assignment, duty->folders,
                                duty->staging_bytes, error);
    return duty->share;
}

static void take_step(uv_work_t *step)
{
    sp_duty *duty = step->data;
    if (duty->stage == SP_DUTY_OPENING)
        sp_guard(open_share, duty, &duty->outcome);
    else if (duty->stage == SP_DUTY_RUNNING)
        sp_share_run(duty->share, duty->peers, &duty->outcome);
    else if (duty->share)
        sp_share_close(duty->share, duty->keep_outputs);
}

static void release(sp_duty *duty)
{
    uv_timer_stop(&duty->heartbeat);
    send_message(duty, SHARDPLAN__V1__WORKER_MESSAGE__KIND_RELEASED,
                 (worker_message){.released = true});
    sp_arena_destroy(duty->assignment_arena);
    sp_arena_destroy(duty->peers_arena);
    duty->assignment_arena = duty->peers_arena = NULL;
    duty->share = NULL;
    duty->stage = SP_DUTY_NONE;
    duty->released(duty->context);
}

static void begin_step(sp_duty *duty, sp_duty_stage stage);

static void after_step(uv_work_t *step, int status)
{
    (void)status;
    sp_duty *duty = step->data;
    const sp_duty_stage taken = duty->stage;
    if (taken == SP_DUTY_CLOSING) {
        release(duty);
        return;
    }
    duty->stage = SP_DUTY_WAITING;
    if (taken == SP_DUTY_OPENING && duty->share)
        send_ready(duty);
    else if (duty->outcome.code != SP_CANCELLED)
        send_result(duty);
    if (duty->ended)
        begin_step(duty, SP_DUTY_CLOSING);
}

static void begin_step(sp_duty *duty, sp_duty_stage stage)
{
    duty->stage = stage;
    duty->outcome = (sp_error){SP_OK};
    uv_queue_work(duty->heartbeat.loop, &duty->step, take_step, after_step);
}

static void end_job(sp_duty *duty, bool keep_outputs)
{
    if (duty->stage == SP_DUTY_NONE || duty->ended)
        return;
    duty->ended = true;
    duty->keep_outputs = keep_outputs;
    if (duty->stage == SP_DUTY_RUNNING)
        sp_share_cancel(duty->share);
    else if (duty->stage == SP_DUTY_WAITING)
        begin_step(duty, SP_DUTY_CLOSING);
}

void sp_duty_obey(sp_duty *duty, sp_arena *arena, const Shardplan__V1__WorkerCommand *command)
{
    const Shardplan__V1__WorkerCommand__KindCase kind = command->kind_case;
    if (kind == SHARDPLAN__V1__WORKER_COMMAND__KIND_ASSIGNMENT && duty->stage == SP_DUTY_NONE) {
        duty->job = command->job;
        duty->assignment = command->assignment;
        duty->assignment_arena = arena;
        duty->ended = false;
        uv_timer_start(&duty->heartbeat, send_progress, HEARTBEAT_MS, HEARTBEAT_MS);
        begin_step(duty, SP_DUTY_OPENING);
        return;
    }
    if (kind == SHARDPLAN__V1__WORKER_COMMAND__KIND_PEERS && command->job == duty->job &&
        duty->stage == SP_DUTY_WAITING && duty->share && !duty->peers_arena) {
        duty->peers = command->peers;
        duty->peers_arena = arena;
        begin_step(duty, SP_DUTY_RUNNING);
        return;
    }
    if (kind == SHARDPLAN__V1__WORKER_COMMAND__KIND_END && command->job == duty->job)
        end_job(duty, command->end->done);
    sp_arena_destroy(arena);
}

/* Once the daemon has been told of success it may report the job done, so the outputs stay. */
void sp_duty_abandon(sp_duty *duty)
{
    end_job(duty, duty->stage == SP_DUTY_WAITING && duty->peers_arena && !duty->outcome.code);
}

void sp_duty_init(sp_duty *duty, uv_loop_t *loop)
{
    uv_timer_init(loop, &duty->heartbeat);
    duty->heartbeat.data = duty->step.data = duty;
}

void sp_duty_close(sp_duty *duty)
{
    uv_close((uv_handle_t *)&duty->heartbeat, NULL);
}
