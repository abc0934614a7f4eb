/* Three lines: a mesh, a shape in the same form, and a layout. What is read must print and read
 * back as itself. */
#include "base/parse.h"
#include "daemon/planner/layout/layout.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>

void fuzz_one(sp_arena *arena, sp_bytes input, sp_error *error)
{
    char *text = sp_strdup(arena, input.data);
    const char *mesh_line = strsep(&text, "\n"), *shape_line = strsep(&text, "\n");
    int64_t sizes[SP_PARSED_MESH_AXES];
    int axes;
    sp_mesh mesh;
    sp_extents shape = {0};
    sp_layout layout, again;
    if (!text || !sp_parse_mesh(mesh_line, sizes, &axes, error) ||
        !sp_mesh_make(sizes, (size_t)axes, &mesh, error) ||
        !sp_parse_mesh(shape_line, shape.size, &shape.rank, error) ||
        !sp_layout_parse(text, &shape, &mesh, &layout, error))
        return;
    const char *printed = sp_layout_text(arena, &layout, shape.rank);
    FUZZ_CHECK(sp_layout_parse(printed, &shape, &mesh, &again, error));
    FUZZ_CHECK(sp_layout_equal(&layout, &again));
    FUZZ_CHECK(sp_layout_local_elements(&layout, &shape, &mesh) <= sp_extents_elements(&shape));
}
