/* From the builder's draft to the graph: drops what nothing reads, numbers the rest so that names
 * play no part, and then settles the names. */
#pragma once

#include "daemon/planner/graph/builder.h"

const sp_graph *sp_build_finish(sp_graph_builder *builder);
