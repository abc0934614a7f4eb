/* What attention's kernels hold besides their operands, their results and their rule's scratch. */
#pragma once

#include "daemon/planner/program/program.h"

/* While forward runs. 0 for a step that is no attention. */
int64_t sp_attention_workspace_bytes(const sp_program *program, const sp_instruction *step);
/* Whether it is a slice of attention's queries, and builds a mask that the whole call would not. */
bool sp_needs_explicit_mask(const sp_instruction *step);
