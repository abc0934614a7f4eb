/* What a kernel holds while it runs, besides its operands and results. Where PyTorch's kernels for
 * the CPU and for CUDA differ, the larger counts. */
#pragma once

#include "daemon/planner/program/program.h"

/* Of a step that has a rule. The strides of its operands must be set. */
int64_t sp_temporary_bytes(const sp_program *program, const sp_instruction *step);
