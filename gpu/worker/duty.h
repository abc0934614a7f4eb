/* Takes a worker through one job after another, as the daemon commands.
 * The loop only passes messages; whatever blocks runs on libuv's threads, a step at a time. */
#pragma once

#include "gpu/worker/share.h"

#include <uv.h>

typedef enum sp_duty_stage {
    SP_DUTY_NONE,
    SP_DUTY_OPENING,
    SP_DUTY_WAITING, /* for the daemon */
    SP_DUTY_RUNNING,
    SP_DUTY_CLOSING,
} sp_duty_stage;

typedef struct sp_duty {
    /* Set by the owner. */
    const sp_folders *folders;
    size_t staging_bytes;
    void (*send)(void *context, const Shardplan__V1__WorkerMessage *message);
    void (*released)(void *context);
    void *context;

    sp_duty_stage stage;
    uv_timer_t heartbeat;
    uv_work_t step;
    uint64_t job;
    sp_arena *assignment_arena, *peers_arena;
    const Shardplan__V1__Assignment *assignment;
    const Shardplan__V1__Peers *peers;
    sp_share *share;
    sp_error outcome; /* of the last step */
    bool ended, keep_outputs;
} sp_duty;

void sp_duty_init(sp_duty *duty, uv_loop_t *loop);
/* Takes over the arena, in which the command lies. */
void sp_duty_obey(sp_duty *duty, sp_arena *arena, const Shardplan__V1__WorkerCommand *command);
/* Gives up the job, if there is one. `released` follows. */
void sp_duty_abandon(sp_duty *duty);
/* Once the stage is SP_DUTY_NONE. */
void sp_duty_close(sp_duty *duty);
