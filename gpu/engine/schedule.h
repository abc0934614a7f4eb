/* Cuts a rank's moves into messages that fit a staging slot, and orders them.
 *
 * Sender and receiver cut and order alike without talking, and every rank's order is a part of one
 * order over all messages. The earliest unfinished message is thus first in line at both of its
 * ends, which is why little staging memory can slow a run but never deadlock it. */
#pragma once

#include "gpu/engine/moves.h"
#include "gpu/kernels/device.h"

enum { SP_SLOT_BYTES = 1 << 20, SP_PHASES = 2 };

/* A part of a move: one index of each dimension before `dim`, `rows` of that, all of the rest. */
typedef struct sp_piece {
    const sp_move *move;
    int64_t source_start, target_start, rows, bytes;
    int dim;
    bool dense_source, dense_target;
} sp_piece;

/* One message, of pieces packed back to back; or one reduction, with a piece for each term. */
typedef struct sp_transfer_task {
    SP_LIST(sp_piece) pieces;
    int64_t bytes; /* of the message, or of one term */
    int64_t round, turn;
    bool reduces;
} sp_transfer_task;

typedef SP_LIST(sp_transfer_task) sp_task_list;

typedef struct sp_phase {
    sp_task_list sends, receives;
    SP_LIST(sp_piece) local;
} sp_phase;

typedef struct sp_schedule {
    sp_phase phases[SP_PHASES];
} sp_schedule;

void sp_schedule_make(sp_arena *arena, const sp_moves *moves, const sp_seat *seat,
                      sp_schedule *schedule);

/* How far apart a reduction's terms lie in their slot. */
int64_t sp_term_spacing(int terms);

/* The shape of a copy of the piece, with dimensions merged where they can be, and no addresses.
 * NULL for a shard stands for the piece packed densely. */
void sp_piece_copy(const sp_piece *piece, const sp_local_shard *source,
                   const sp_local_shard *target, sp_box_copy *copy);
