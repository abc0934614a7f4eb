/* What a kernel holds while it runs, besides its operands and results. */
#pragma once

#include "daemon/planner/program/plan.h"

/* Of a step that has a rule. The strides of its operands must be set. */
int64_t sp_temporary_bytes(const sp_program *program, const sp_instruction *step);
/* The same of its backward, besides the gradients. `gets_gradient` is by operand. */
int64_t sp_backward_temporary_bytes(const sp_program *program, const sp_instruction *step,
                                    const bool *gets_gradient);
/* What PyTorch sets aside for cuBLAS, for good. */
int64_t sp_blas_workspace_bytes(const sp_plan *plan);
