/* Runs a schedule: packs, sends, receives, unpacks and reduces, all overlapped, in fixed memory. */
#pragma once

#include "base/stop.h"
#include "gpu/engine/fabric.h"
#include "gpu/engine/schedule.h"

typedef struct sp_executor sp_executor;

typedef struct sp_traffic {
    atomic_int_fast64_t sent_bytes;    /* to other ranks */
    atomic_int_fast64_t written_bytes; /* to this rank's shards */
} sp_traffic;

/* It borrows its arguments. `wake` is an eventfd that ends its sleeps. */
sp_executor *sp_executor_create(sp_fabric *fabric, sp_device *device, size_t staging_bytes,
                                int wake, sp_traffic *traffic, sp_error *error);
void sp_executor_destroy(sp_executor *run);

/* `mark` is the device's, and is freed. After a failure the fabric is aborted. */
bool sp_executor_run(sp_executor *run, const sp_schedule *schedule, void *const *shards, void *mark,
                     const sp_stop *stop, sp_error *error);
