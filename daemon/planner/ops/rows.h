/* What softmax shares with its kin in other families. */
#pragma once

#include "daemon/planner/ops/builder.h"

/* The rewrite and exchanges for when x's dimension `dim`, an SP_FACTOR_SYNC, is split. */
void sp_rule_split_softmax(sp_builder *b, const sp_tensor *x, int dim, const char *variant);
