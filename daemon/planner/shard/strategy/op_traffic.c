#include "daemon/planner/shard/strategy/op_traffic.h"

#include "base/checked.h"
#include "daemon/planner/shard/strategy/op_cost.h"

#include <math.h>

enum {
    WORD_BYTES = 4,            /* a thread's narrower load takes as long */
    SHARED_MEMORY = 48 * 1024, /* what a block of threads can keep of a row */
};

static double elements_of(const sp_layout_pair *pair)
{
    return pair->layout ? (double)pair->layout->elements : 0;
}

static bool is_broadcast(const sp_strategy *strategy, int operand)
{
    const double elements = elements_of(&strategy->operands[operand]);
    return elements > 1 && elements < elements_of(&strategy->outputs[0]);
}

/* Whether CUDA's kernel loads several elements at once. A pointwise one does only if its tensors
 * are all alike. */
static bool is_vectorised(const sp_op_site *site, const sp_strategy *strategy)
{
    if (site->rule->kernel != SP_KERNEL_POINTWISE)
        return site->rule->kernel != SP_KERNEL_OTHER && site->rule->kernel != SP_KERNEL_ROWS;
    for (int i = 0; i < site->rule->operand_count; i++)
        if (is_broadcast(strategy, i) || site->operands[i]->dtype != site->outputs[0]->dtype)
            return false;
    return true;
}

/* Softmax and the norms read a row for its statistics, and again for the result. */
static bool rereads_rows(const sp_op_site *site, const sp_strategy *strategy, const sp_mesh *mesh)
{
    sp_factor_set row = 0;
    for (int f = 0; f < site->rule->factor_count; f++)
        row |= (sp_factor_set)(site->rule->factors[f].kind == SP_FACTOR_SYNC) << f;
    return row && sp_local_points(site->rule, strategy, mesh, row) > SHARED_MEMORY / WORD_BYTES;
}

static double bytes_of(const sp_layout_pair *pair, const sp_meta *meta, int least_bytes)
{
    return elements_of(pair) * (double)sp_max(least_bytes, sp_dtype_bytes(meta->dtype));
}

/* A fused kernel's traffic is that of the ops in it that join two full tensors, or keep one. */
bool sp_is_fused_away(const sp_cluster *cluster, const sp_rule *rule)
{
    if (!cluster->runs_compiled || rule->flops > 0 || rule->backward_may_be_nonlinear ||
        rule->kernel == SP_KERNEL_ROWS || !rule->output_count)
        return false;
    for (int f = 0; f < rule->factor_count; f++)
        if (rule->factors[f].kind == SP_FACTOR_SYNC || rule->factors[f].kind == SP_FACTOR_WHOLE)
            return false;
    int full = 0;
    for (int i = 0; i < rule->operand_count; i++) {
        if (rule->operands[i].sparse_read)
            return false;
        full += sp_factors_of_tensor(&rule->operands[i]) == sp_factors_of_tensor(rule->outputs);
    }
    const bool keeps_operand = rule->operand_count == 1 && rule->operands[0].saved;
    return rule->kernel != SP_KERNEL_POINTWISE || (full < 2 && !keeps_operand);
}

sp_op_traffic sp_count_traffic(const sp_network *network, const sp_op_site *site,
                               const sp_strategy *strategy)
{
    const sp_rule *rule = site->rule;
    const sp_mesh *mesh = &network->mesh;
    const bool is_gpu = network->cluster->is_gpu;
    const int least = is_gpu && !network->cluster->runs_compiled && !is_vectorised(site, strategy)
                          ? WORD_BYTES
                          : 1;
    sp_op_traffic moved = {0};
    double written = 0, arriving = 0;
    for (int i = 0; i < rule->output_count; i++) {
        const double bytes = bytes_of(&strategy->outputs[i], site->outputs[i], least);
        written += bytes;
        moved.backward += rule->outputs[i].saved ? bytes : 0;
        arriving += strategy->outputs[i].gradient ? bytes : 0;
    }
    int saved_count = 0;
    for (int i = 0; i < rule->operand_count; i++) {
        const double bytes = bytes_of(&strategy->operands[i], site->operands[i], least);
        moved.forward += rule->operands[i].sparse_read ? fmin(bytes, written) : bytes;
        moved.backward += rule->operands[i].saved ? bytes : 0;
        saved_count += rule->operands[i].saved;
        if (!strategy->operands[i].gradient)
            continue;
        moved.gradient_count++;
        moved.backward += bytes;
        /* Its gradient is made at full size, and then summed. */
        if (rule->kernel == SP_KERNEL_POINTWISE && is_broadcast(strategy, i))
            moved.backward += written;
    }
    /* Each gradient that needs another operand has its own kernel. Attention's has one for all. */
    const bool is_one_kernel = rule->kernel == SP_KERNEL_FUSED_ATTENTION;
    moved.backward +=
        arriving * (is_one_kernel || sp_min(saved_count, moved.gradient_count) < 2 ? 1 : 2);
    if (is_gpu && rereads_rows(site, strategy, mesh)) {
        const double rows = bytes_of(&strategy->operands[0], site->operands[0], least);
        moved.forward += rows;
        moved.backward += rows;
    }
    const double saved = (double)sp_scratch_bytes(rule, strategy, mesh, SP_SCRATCH_SAVED);
    moved.forward +=
        written + saved + 2 * (double)sp_scratch_bytes(rule, strategy, mesh, SP_SCRATCH_FORWARD);
    moved.backward +=
        saved + 2 * (double)sp_scratch_bytes(rule, strategy, mesh, SP_SCRATCH_BACKWARD);
    return moved;
}
