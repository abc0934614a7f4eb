#include "daemon/planner/layout/placements.h"

#include "base/checked.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

typedef struct placement {
    sp_placement_kind kind;
    sp_reduction reduction;
    int64_t dim;
    int64_t stride; /* of a _StridedShard: the pieces that later axes have cut before it */
} placement;

static bool take(const char **at, char wanted)
{
    *at += strspn(*at, " \t\r\n");
    const bool found = **at == wanted;
    *at += found;
    return found;
}

static bool take_word(const char **at, const char *word)
{
    *at += strspn(*at, " \t\r\n");
    const size_t length = strlen(word);
    const bool found = strncasecmp(*at, word, length) == 0 &&
                       !isalnum((unsigned char)(*at)[length]) && (*at)[length] != '_';
    *at += found ? length : 0;
    return found;
}

/* It may follow its keyword, in a short or a long form. */
static bool read_number(const char **at, const char *keyword, const char *other, int64_t *number)
{
    if ((take_word(at, keyword) || take_word(at, other)) && !take(at, '='))
        return false;
    char *end;
    *number = strtoll(*at, &end, 10);
    const bool found = end != *at;
    *at = end;
    return found;
}

static bool read_reduction(const char **at, sp_reduction *reduction)
{
    static const char *const NAMES[] = {
        [SP_SUM] = "sum", [SP_MEAN] = "avg", [SP_MIN] = "min", [SP_MAX] = "max"};
    *reduction = SP_SUM;
    if (take_word(at, "reduce_op") && !take(at, '='))
        return false;
    const char quote = take(at, '\'') ? '\'' : take(at, '"') ? '"' : '\0';
    for (int i = 0; i < SP_COUNT_OF(NAMES); i++)
        if (take_word(at, NAMES[i])) {
            *reduction = (sp_reduction)i;
            return !quote || take(at, quote);
        }
    return !quote;
}

static bool read_placement(const char **at, placement *read)
{
    *read = (placement){.kind = SP_SPLIT, .stride = 1};
    if (take_word(at, "Replicate") || take_word(at, "R")) {
        read->kind = SP_WHOLE;
        return !take(at, '(') || take(at, ')');
    }
    if (take_word(at, "Partial") || take_word(at, "P")) {
        read->kind = SP_PARTIAL;
        return !take(at, '(') || (read_reduction(at, &read->reduction) && take(at, ')'));
    }
    const bool is_strided = take_word(at, "_StridedShard") || take_word(at, "_S");
    return (is_strided || take_word(at, "Shard") || take_word(at, "S")) && take(at, '(') &&
           read_number(at, "dim", "dim", &read->dim) &&
           (!is_strided ||
            (take(at, ',') && read_number(at, "sf", "split_factor", &read->stride))) &&
           take(at, ')');
}

/* Returns how many there are, or 0. Only those that a mesh can have are kept. */
static int read_list(const char *at, placement list[SP_MAX_AXES])
{
    const char closing = take(&at, '[') ? ']' : take(&at, '(') ? ')' : '\0';
    for (int count = 1;; count++) {
        if (!read_placement(&at, &list[sp_min(count, SP_MAX_AXES) - 1]))
            return 0;
        const bool has_comma = take(&at, ',');
        if (take(&at, closing))
            return !closing || take(&at, '\0') ? count : 0;
        if (!has_comma)
            return 0;
    }
}

/* Earlier axes cut first, unless a stride puts one behind later ones. */
static bool split_dim(const placement *by_axis, const sp_mesh *mesh, int dim, sp_layout *layout,
                      sp_error *error)
{
    int order[SP_MAX_AXES], count = 0;
    for (int axis = mesh->axis_count - 1; axis >= 0; axis--) {
        if (by_axis[axis].kind != SP_SPLIT || by_axis[axis].dim != dim)
            continue;
        int place = 0;
        int64_t pieces = 1;
        while (pieces < by_axis[axis].stride && place < count)
            pieces *= mesh->size[order[place++]];
        if (pieces != by_axis[axis].stride)
            return sp_fail(error, SP_INVALID, "no order of mesh axes gives that split_factor");
        memmove(order + place + 1, order + place, sizeof *order * (size_t)(count++ - place));
        order[place] = axis;
    }
    for (int i = 0; i < count; i++)
        sp_layout_split(layout, order[i], dim, 1, 1);
    return true;
}

static bool make_layout(placement *by_axis, const sp_extents *shape, const sp_mesh *mesh,
                        sp_layout *layout, sp_error *error)
{
    for (int axis = 0; axis < mesh->axis_count; axis++) {
        placement *each = &by_axis[axis];
        if (each->kind == SP_SPLIT && (each->dim >= shape->rank || each->dim < -shape->rank))
            return sp_fail(error, SP_INVALID, "Shard(%lld): the tensor has %d dimension%s",
                           (long long)each->dim, shape->rank, shape->rank == 1 ? "" : "s");
        each->dim += each->dim < 0 ? shape->rank : 0;
        if (each->kind != SP_PARTIAL)
            continue;
        SP_EACH_AXIS (other, sp_layout_axes(layout, SP_PARTIAL))
            if (by_axis[other].reduction != each->reduction)
                return sp_fail(error, SP_INVALID, "its pending reductions must be of one kind");
        layout->axis[axis] = (sp_placement){SP_PARTIAL, (int16_t)each->reduction};
    }
    for (int dim = 0; dim < shape->rank; dim++)
        if (!split_dim(by_axis, mesh, dim, layout, error))
            return false;
    return true;
}

bool sp_placements_parse(const char *text, const sp_extents *shape, const sp_mesh *mesh,
                         bool may_skip_first_axis, sp_layout *layout, sp_error *error)
{
    placement list[1 + SP_MAX_AXES] = {{SP_WHOLE}};
    const int count = read_list(text, list + 1);
    if (!count)
        return sp_fail(error, SP_INVALID,
                       "write placements like 'Shard(0), Replicate(), Partial()', or a layout "
                       "like S0R");
    const bool skips = may_skip_first_axis && count == mesh->axis_count - 1;
    if (count != mesh->axis_count && !skips)
        return sp_fail(error, SP_INVALID,
                       "it has %d placement%s and the mesh has %d ax%cs; write one for each", count,
                       count == 1 ? "" : "s", mesh->axis_count, mesh->axis_count == 1 ? 'i' : 'e');
    sp_layout made = {0};
    if (!make_layout(list + !skips, shape, mesh, &made, error))
        return false;
    sp_layout_normalize(&made, shape, mesh);
    *layout = made;
    return true;
}
