/* Exact counts of elements, summed over all ranks, for the bytes of a route. They stop at
 * INT64_MAX. Private to this folder. */
#pragma once

#include "daemon/planner/layout/layout.h"

int64_t sp_elements_held(const sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh);
/* Those that ranks hold in `to` and not in `from`. */
int64_t sp_elements_lacking(const sp_layout *from, const sp_layout *to, const sp_extents *shape,
                            const sp_mesh *mesh);
