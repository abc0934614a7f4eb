/* What the worker program and the tests use of the engine, beyond its public header. */
#pragma once

#include "gpu/engine/moves.h"
#include "gpu/kernels/device.h"
#include "gpu/shardplan-engine.h"

/* Makes a device that adds to the eventfd `wake` whenever one of its tickets is done. */
typedef sp_device *sp_device_maker(int number, int wake, sp_error *error);

sp_engine *sp_engine_open(sp_device_maker *make_device, int number, size_t staging_bytes,
                          sp_error *error);

/* Prepares for the seat that the engine has or will have. The files must outlive the batch. */
sp_batch *sp_batch_create(sp_engine *engine, const Shardplan__V1__TransferBatch *message,
                          const sp_seat *seat, sp_error *error);
