/* The graph's symbols and placeholders, as the options shape them. */
#pragma once

#include "daemon/planner/graph/builder.h"

bool sp_build_declare_inputs(sp_graph_builder *builder);
bool sp_build_check_bindings(sp_graph_builder *builder);
