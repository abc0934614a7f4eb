/* Reads the sizes and metas that the export recorded. */
#pragma once

#include "daemon/planner/graph/builder.h"

bool sp_build_read_size(sp_graph_builder *builder, sp_source_size source, sp_size *size);
bool sp_build_read_meta(sp_graph_builder *builder, const sp_source_meta *source, sp_meta *meta);
/* Equal metas become one pointer. NULL if the tensor cannot exist. */
const sp_meta *sp_build_intern_meta(sp_graph_builder *builder, const sp_meta *meta);
/* Has the next unknown size take the export's name for it. False if this size is none. */
bool sp_build_expect_unknown(sp_graph_builder *builder, const sp_source_size *recorded);
