/* How long it takes to price a route, over all pairs of a tensor's plain and partial layouts. */
#include "base/checked.h"
#include "base/stop.h"
#include "daemon/planner/layout/route.h"

#include <stdio.h>

enum { DIMS = 3, CHOICES = DIMS + 2, MOST_LAYOUTS = CHOICES * CHOICES * CHOICES * CHOICES };

/* Each axis is whole, partial, or splits one dimension. */
static int list_layouts(const sp_extents *shape, const sp_mesh *mesh, sp_layout *layouts)
{
    int count = 1;
    for (int axis = 0; axis < mesh->axis_count; axis++)
        count *= CHOICES;
    for (int number = 0; number < count; number++) {
        layouts[number] = (sp_layout){0};
        for (int axis = 0, rest = number; axis < mesh->axis_count; axis++, rest /= CHOICES) {
            if (rest % CHOICES < DIMS)
                sp_layout_split(&layouts[number], axis, rest % CHOICES, 1, 1);
            else if (rest % CHOICES == DIMS)
                layouts[number].axis[axis].kind = SP_PARTIAL;
        }
        sp_layout_normalize(&layouts[number], shape, mesh);
    }
    return count;
}

static double nanoseconds_a_pair(const sp_routed_tensor *tensor)
{
    static sp_layout layouts[MOST_LAYOUTS];
    const int count = list_layouts(&tensor->shape, &tensor->network->mesh, layouts);
    static sp_route_end ends[MOST_LAYOUTS];
    for (int index = 0; index < count; index++)
        sp_route_end_init(&ends[index], &layouts[index], &tensor->shape, &tensor->network->mesh);
    const double start = sp_now();
    double pairs = 0;
    for (; sp_now() - start < 0.3; pairs += count * count)
        for (int from = 0; from < count; from++)
            for (int to = 0; to < count; to++)
                sp_route_seconds_between(tensor, &ends[from], &ends[to]);
    return (sp_now() - start) / pairs * 1e9;
}

int main(void)
{
    static const sp_mesh MESHES[] = {
        {1, {8, 1, 1, 1}}, {2, {8, 8, 1, 1}}, {3, {4, 4, 8, 1}}, {4, {2, 4, 4, 8}}};
    sp_cluster cluster;
    sp_error error;
    if (!sp_cluster_builtin("h100", &cluster, &error))
        return 1;
    printf("axes  even ns  uneven ns\n");
    for (int index = 0; index < SP_COUNT_OF(MESHES); index++) {
        const sp_network network = sp_network_make(&cluster, &MESHES[index]);
        const sp_routed_tensor even = {&network, {DIMS, {256, 2048, 4096}}, 2};
        const sp_routed_tensor uneven = {&network, {DIMS, {12, 197, 50257}}, 2};
        printf("%4d  %7.0f  %9.0f\n", MESHES[index].axis_count, nanoseconds_a_pair(&even),
               nanoseconds_a_pair(&uneven));
    }
    return 0;
}
