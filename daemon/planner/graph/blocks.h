/* Finds a graph's blocks from its repeated structure. Names play no part.
 *
 * A block runs from a sublayer to where that kind of sublayer comes again. With attention A, a
 * dense MLP M and experts E, between an embedding and a head:
 *
 *     embedding [A M] [A M] [A E] [A E] head
 *
 * A residual sublayer that never comes again is a block by itself. */
#pragma once

#include "daemon/planner/graph/graph.h"

/* Sets `block` in `nodes`, which are the graph's own, and returns the number of blocks. A region
 * that the model checkpoints is a block, whatever its structure. */
int sp_number_blocks(sp_arena *scratch, const sp_graph *graph, sp_node *nodes);
