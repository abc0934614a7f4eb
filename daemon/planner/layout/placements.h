/* Layouts in DTensor's spelling: a placement for each mesh axis. */
#pragma once

#include "daemon/planner/layout/layout.h"

/* "Shard(0), Replicate()", "[Shard(dim=1), Partial(sum)]", "(S(0), R)", as people and PyTorch write
 * them. With `may_skip_first_axis`, the list may start at axis 1. Otherwise as sp_layout_parse. */
bool sp_placements_parse(const char *text, const sp_extents *shape, const sp_mesh *mesh,
                         bool may_skip_first_axis, sp_layout *layout, sp_error *error);
