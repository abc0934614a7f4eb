/* Layouts the slow and plain way, element by element, and random ones to try. */
#pragma once

#include "base/random.h"
#include "daemon/planner/layout/route.h"
#include "tests/support/test.h"

/* Extents from "8x8", or "" for a scalar; a mesh from "2x4". */
sp_extents shape_of(const char *text);
sp_mesh mesh_of(const char *text);
sp_layout layout_of(const char *text, const sp_extents *shape, const sp_mesh *mesh);
sp_network network_of(const char *cluster, const sp_mesh *mesh);

sp_extents random_shape(sp_random *random);
sp_mesh random_mesh(sp_random *random);
/* Valid, but not normalised. */
sp_layout random_layout(sp_random *random, const sp_extents *shape, const sp_mesh *mesh);

bool holds_index(const sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh, int rank,
                 int dim, int64_t index);
/* `element` counts row-major. */
bool holds(const sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh, int rank,
           int64_t element);
int64_t count_held(const sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh, int rank);
/* Whether two ranks differ on no axis outside `axes`. */
bool share_group(const sp_mesh *mesh, sp_axis_set axes, int a, int b);
/* "[8x8] on 2x2: S0R to RS1", for a failure's message. */
const char *case_text(sp_arena *arena, const sp_extents *shape, const sp_mesh *mesh,
                      const sp_layout *from, const sp_layout *to);
