/* What one rank does, as a straight line of instructions over local tensors of known sizes.
 * An instruction may be a loop, whose body is again a program, over slices. */
#pragma once

#include "daemon/planner/graph/graph.h"
#include "daemon/planner/layout/route.h"
#include "daemon/planner/ops/routed.h"
#include "daemon/planner/ops/rule.h"

typedef enum sp_memory_kind {
    SP_PARAMETERS, /* and buffers */
    SP_GRADIENTS,
    SP_OPTIMIZER,
    SP_ACTIVATIONS,
    SP_TEMPORARIES, /* activations' gradients, gathered parameters, kernels' scratch */
    SP_MEMORY_KINDS
} sp_memory_kind;

/* The values are those of Program.Action.Kind in plan.proto, which defines each. */
typedef enum sp_action_kind {
    SP_RUN_NODE = 1,
    SP_REDISTRIBUTE = 2,
    SP_RUN_LOOP = 3,
    SP_RECOMPUTE = 4,
    SP_START_GATHER = 5,
    SP_FINISH_GATHER = 6,
    SP_START_REDUCTION = 7,
    SP_FINISH_REDUCTION = 8,
} sp_action_kind;

typedef struct sp_action {
    sp_action_kind kind;
    int subject;
} sp_action;

typedef enum sp_pass { SP_FORWARD, SP_BACKWARD, SP_FORWARD_AGAIN } sp_pass;

/* One call to the transport. */
typedef struct sp_collective {
    sp_step_kind kind;
    sp_axis_set axes;
    int64_t bytes; /* that change rank, summed over all ranks */
    double seconds;
    int number;       /* among its program's */
    sp_action action; /* that started it */
} sp_collective;

/* A dimension seen as outer x extent x inner, of which a loop slices the middle. */
typedef struct sp_dim_cut {
    int dim; /* -1: the tensor is not cut */
    int64_t outer, inner;
} sp_dim_cut;

/* The same, of one of a rule's factors. */
typedef struct sp_factor_piece {
    int factor;
    int64_t outer, inner;
} sp_factor_piece;

typedef struct sp_local_tensor {
    int origin; /* the caller's number for it */
    int copy;   /* which of the caller's copies of it, from 1; 0 for the tensor itself */
    sp_dtype dtype;
    int rank;
    unsigned ragged; /* bit d: dimension d has other sizes on other devices or with other data, so
                        it is never cut */
    bool result;
    sp_memory_kind kind;
    int64_t size[SP_MAX_RANK];
    /* In elements. Given for tensors that no step makes; sp_program_measure sets the others. */
    int64_t stride[SP_MAX_RANK];
    /* What a tensor that no step makes adds to memory until its last use. */
    int64_t given_bytes;
} sp_local_tensor;

typedef struct sp_loop sp_loop;

typedef struct sp_instruction {
    int origin;    /* the caller's node */
    int copy;      /* not 0: it is no node, but makes this copy of a tensor for node `origin` */
    int signature; /* equal for steps that are alike */
    int operand_count, output_count;
    const int *operands, *outputs;
    /* NULL for a loop, and for a step that only allocates its outputs. */
    const sp_rule *rule;
    int64_t *factor_sizes;
    sp_factor_set shifted;  /* factors of which the step already holds only a part */
    double startup_seconds; /* of each call, besides its launch */
    bool on_gpu;            /* it runs CUDA's kernel; in a graph without a plan, the CPU's counts */
    bool barrier;           /* never runs in a loop */
    bool ordered;           /* a barrier that keeps its order among others so marked */
    /* By life, where its strategy has other scratch than its rule; else NULL. */
    const int64_t *scratch_bytes;
    /* Of a mixture's experts: how many other ranks send them rows, and what backward makes again.
     */
    int routed_ranks;
    sp_expert_rerun expert_rerun;
    sp_loop *loop;
    /* In a loop's body: what the loop slices, and the step as it is outside the loop. */
    sp_factor_piece piece;
    const struct sp_instruction *outside;

    /* The rest is set when a schedule is expanded. */
    sp_action action; /* that it is a part of */
    sp_pass pass;
    double seconds;          /* on the compute stream */
    double host_seconds;     /* besides what its action takes */
    int64_t temporary_bytes; /* where there is no rule to tell */
    bool aliases;            /* its outputs lie in operand 0's memory */
    const sp_collective *starts, *awaits;
} sp_instruction;

typedef struct sp_program {
    int tensor_count, step_count;
    sp_local_tensor *tensors;
    sp_instruction *steps;
    /* Results are copied away as they are made, and so need not be held to the end. */
    bool is_body;
} sp_program;

/* How a loop's operand or output meets its body. */
typedef struct sp_loop_port {
    int tensor; /* of the body */
    sp_dim_cut cut;
    /* Of an output that is not cut: how the slices' results combine. */
    sp_reduction reduction;
} sp_loop_port;

struct sp_loop {
    int64_t extent, chunk_size;
    sp_program body;
    const sp_loop_port *inputs, *outputs; /* by the step's operands and outputs */
    /* By tensor of the body: how it is cut. */
    const sp_dim_cut *cuts;
    int loss; /* the output whose gradients forward computes, from 1; or 0 */
};

int64_t sp_local_elements(const sp_local_tensor *tensor);
int64_t sp_tensor_bytes(const sp_local_tensor *tensor);
/* Sets the strides of a fresh, row-major tensor. */
void sp_tensor_make_contiguous(sp_local_tensor *tensor);
bool sp_tensor_is_contiguous(const sp_local_tensor *tensor);

/* Of the scratch tensors with this life, in the instruction's rule. */
int64_t sp_step_scratch_bytes(const sp_instruction *step, int life);

/* An instruction for each node and a tensor for each value, under the same numbers. */
sp_program sp_program_of_graph(sp_arena *arena, const sp_graph *graph);
/* Whether sums of its tensors' bytes stay far from overflow, as sp_program_measure needs. */
bool sp_program_is_countable(const sp_program *program);

/* Gives the body the sizes of one chunk. It must hold no loop yet. */
void sp_loop_resize(sp_loop *loop, int64_t chunk_size);
