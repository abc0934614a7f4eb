/* A worker's share of one job: its files, its engine and its list.
 * Opening, running and closing block, and are for one thread at a time. */
#pragma once

#include "base/bytes.h"
#include "gpu/engine/folders.h"
#include "shardplan/v1/transfer.pb-c.h"

typedef struct sp_share sp_share;

/* The arena must outlive the share, and the assignment too. NULL on failure. */
sp_share *sp_share_open(sp_arena *arena, const Shardplan__V1__Assignment *assignment,
                        const sp_folders *folders, size_t staging_bytes, sp_error *error);
sp_bytes sp_share_address(const sp_share *share);
/* Moves the data and publishes the outputs. */
bool sp_share_run(sp_share *share, const Shardplan__V1__Peers *peers, sp_error *error);
void sp_share_close(sp_share *share, bool keep_outputs);

/* These two are for another thread, while the share runs. */
int64_t sp_share_done_bytes(const sp_share *share);
void sp_share_cancel(sp_share *share);
