#pragma once

#include "daemon/server/codec/summary_encode.h"

/* Sets Summary.experts. */
void sp_experts_encode(sp_arena *arena, const sp_planned_step *step,
                       Shardplan__V1__Summary *summary);
