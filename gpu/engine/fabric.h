/* Numbered messages between ranks, over UCX. For one thread at a time. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

enum { SP_MAX_RANKS = 1 << 20 };

typedef struct sp_fabric sp_fabric;

/* Messages from one rank to another are numbered from 0 for the life of the fabric, and a receive
 * takes the message of its number. So no run can take another's data. */
typedef struct sp_parcel {
    int peer;
    uint64_t number;
    void *data;
    size_t bytes;
    bool on_device;
    int *pending; /* one more until the message is through */
} sp_parcel;

sp_fabric *sp_fabric_open(sp_error *error);
void sp_fabric_close(sp_fabric *fabric);
const void *sp_fabric_address(const sp_fabric *fabric, size_t *length);
/* Whether this build of UCX takes CUDA memory. */
bool sp_fabric_takes_cuda(const sp_fabric *fabric);
/* Registers the staging memory with the network cards, once and for all messages from it. If that
 * fails, UCX registers each message, as it does those in other memory. */
void sp_fabric_register(sp_fabric *fabric, void *start, size_t bytes, bool on_device);
bool sp_fabric_connect(sp_fabric *fabric, int rank, int size, const void *const *addresses,
                       const size_t *lengths, sp_error *error);

uint64_t sp_fabric_next_send(sp_fabric *fabric, int rank);
uint64_t sp_fabric_next_receive(sp_fabric *fabric, int rank);
/* Failures show in sp_fabric_healthy. */
void sp_fabric_send(sp_fabric *fabric, const sp_parcel *parcel);
void sp_fabric_receive(sp_fabric *fabric, const sp_parcel *parcel);

/* Does what can be done now. False if that was nothing. */
bool sp_fabric_progress(sp_fabric *fabric);
/* After a progress that did nothing: sleeps until there is work, `wake` is readable, or for a
 * short while. */
void sp_fabric_sleep(sp_fabric *fabric, int wake);
bool sp_fabric_healthy(sp_fabric *fabric, sp_error *error);
/* A rank that a message is waiting for, or -1. */
int sp_fabric_awaited_peer(const sp_fabric *fabric);
/* Tells the peers why, and lets go of every message's memory. Only closing may follow. */
void sp_fabric_abort(sp_fabric *fabric, const sp_error *cause);
