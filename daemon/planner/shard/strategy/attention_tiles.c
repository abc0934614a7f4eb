#include "daemon/planner/shard/strategy/attention_tiles.h"

#include "base/checked.h"
#include "daemon/planner/ops/sequence.h"

#include <math.h>

/* Of one tile, with its merging. A pass reads or writes all scores in float32 at least. A cap adds
 * passes, and so do the casts around products in 16 bits. */
typedef struct tile_weight {
    double products, kernels, host_ops, passes, passes_of_cap, passes_of_casts;
} tile_weight;

static const tile_weight FORWARD = {1, 21, 32, 10, 4, 2}, BACKWARD = {2.5, 23, 40, 16, 3, 4};

sp_tiled_seconds sp_price_tiles(const sp_cluster *cluster, const sp_op_site *site,
                                sp_tiled_work work)
{
    const tile_weight *weight = work.is_backward ? &BACKWARD : &FORWARD;
    const bool is_capped = site->rule->sequence->is_capped;
    const sp_dtype given = site->operands[0]->dtype;
    const sp_dtype wide = sp_dtype_bytes(given) < 4 ? SP_FLOAT32 : given;
    const sp_dtype of_products = is_capped ? given : wide;
    const double passes = weight->passes + is_capped * weight->passes_of_cap +
                          (of_products != wide) * weight->passes_of_casts;
    const double keys = work.scores / (double)sp_max(1, work.queries);
    const double tiles = (double)sp_ceil_div(work.queries, SP_QUERY_TILE) *
                         ceil(keys / (double)sp_key_tile(cluster->is_gpu));
    const double scores = work.scores * work.heads;
    const double widths = (double)site->operands[0]->shape.dim[SP_WIDTH_DIM].value +
                          (double)site->operands[2]->shape.dim[SP_WIDTH_DIM].value;
    return (sp_tiled_seconds){
        sp_kernel_seconds(cluster, 2 * scores * widths * weight->products, of_products, 0) +
            sp_memory_seconds(cluster, work.bytes + passes * scores * sp_dtype_bytes(wide)) +
            tiles * weight->kernels * cluster->launch_seconds,
        tiles * weight->host_ops * cluster->host_op_seconds};
}
