/* Predicts how PyTorch lays out a step's results, and which copies its kernel makes on the way:
 * whether a reshape is a view, and whether a matmul can read its operands where they lie. */
#pragma once

#include "daemon/planner/program/program.h"

/* Sets the strides of the step's outputs as views of operand 0. False if they must be copies. */
bool sp_strides_of_views(sp_program *program, const sp_instruction *step);
/* Sets the strides of outputs that the step allocates. */
void sp_strides_of_results(sp_program *program, const sp_instruction *step);
/* Bytes of the copies of operands that the kernel holds while it runs. */
int64_t sp_operand_copy_bytes(const sp_program *program, const sp_instruction *step);
/* Sets the strides of one chunk of `whole`. False if it must be a copy. */
bool sp_strides_of_slice(const sp_local_tensor *whole, sp_dim_cut cut, sp_local_tensor *slice);
