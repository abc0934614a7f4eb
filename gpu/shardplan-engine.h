/* The transfer engine: runs lists of box transfers between processes, over UCX.
 *
 *     create -> exchange addresses -> connect -> prepare once -> run many times
 *
 * Runs execute in the order in which they are started, so any two ranks must start the batches
 * that they share in the same order. A run that fails breaks the engine: every later run fails
 * with the same cause, the peers are told, and the way on is a new engine.
 *
 * Functions that return int give 0 or a gRPC status code, and sp_engine_error has the cause.
 * All but connect and destroy may be called from several threads. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SP_ENGINE_API __attribute__((visibility("default")))

enum { SP_ENGINE_CPU = -1 };

typedef struct sp_engine sp_engine;
typedef struct sp_batch sp_batch;
typedef struct sp_run sp_run;

/* Why this thread's last call failed. */
SP_ENGINE_API const char *sp_engine_error(void);

/* `device` is where the tensors are: SP_ENGINE_CPU or a CUDA device's number. Boxes that are not
 * contiguous pass through `staging_bytes` of memory; 0 means 16 MiB. */
SP_ENGINE_API int sp_engine_create(int device, size_t staging_bytes, sp_engine **engine);
/* Every run must have been waited for. */
SP_ENGINE_API void sp_engine_destroy(sp_engine *engine);
/* What the peers need to reach this engine. */
SP_ENGINE_API const void *sp_engine_address(const sp_engine *engine, size_t *length);
/* Makes the engine `rank` of `size`, given every rank's address. It waits for nobody, but fails
 * if a peer on this host is gone already. */
SP_ENGINE_API int sp_engine_connect(sp_engine *engine, int rank, int size,
                                    const void *const *addresses, const size_t *lengths);
/* Breaks the engine, from any thread: its runs end as cancelled. The peers are told then, or when
 * it is destroyed. */
SP_ENGINE_API void sp_engine_cancel(sp_engine *engine);
/* Bytes sent to other ranks so far. */
SP_ENGINE_API int64_t sp_engine_sent_bytes(const sp_engine *engine);
/* Bytes written to this rank's shards so far, in memory and in files. */
SP_ENGINE_API int64_t sp_engine_written_bytes(const sp_engine *engine);

/* Checks and schedules this rank's part of a serialised shardplan.v1.TransferBatch. */
SP_ENGINE_API int sp_batch_prepare(sp_engine *engine, const void *message, size_t length,
                                   sp_batch **batch);
/* The same for a job's shardplan.v1.Assignment, whose shards may also be in files. It opens those
 * and reserves the outputs, but only under the `count` folders. */
SP_ENGINE_API int sp_batch_prepare_assignment(sp_engine *engine, const void *message, size_t length,
                                              const char *const *folders, size_t count,
                                              sp_batch **batch);
/* After its run: flushes the outputs to disk under their names. Otherwise freeing removes them. */
SP_ENGINE_API int sp_batch_publish(sp_batch *batch);
SP_ENGINE_API void sp_batch_free(sp_batch *batch);

typedef struct sp_run_options {
    /* From when the run's turn comes. 0: none. */
    double timeout_seconds;
    /* On a CUDA device, the run follows the work that is now queued on this cudaStream_t, and
     * also the cudaEvent_t `event` unless that is NULL. */
    void *stream, *event;
} sp_run_options;

/* `shards` has the memory of each shard of this rank that is in no file, in the order of the batch.
 * Once a run has ended, well or not, the engine touches none of it, and every stream sees what it
 * wrote. */
SP_ENGINE_API int sp_batch_run(sp_batch *batch, void *const *shards, const sp_run_options *options);
/* The same, on the engine's own thread. */
SP_ENGINE_API int sp_batch_start(sp_batch *batch, void *const *shards,
                                 const sp_run_options *options, sp_run **run);
/* Waits for the run's end and frees it. */
SP_ENGINE_API int sp_run_wait(sp_run *run);

#ifdef __cplusplus
}
#endif
