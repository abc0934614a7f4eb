#include "daemon/planner/ops/attention_memory.h"

#include <math.h>

enum { LENGTH = 2, WIDTH = 3 };
enum { WIDEST_FLASH_HEAD = 256, WIDEST_WINDOWED_HEAD = 128, EFFICIENT_ALIGNMENT_BYTES = 16 };

static bool suits_flash(const sp_attention *a)
{
    const int64_t width = a->q->size[WIDTH].value;
    /* PyTorch's op aligns a causal mask at the top left, and flash at the bottom right. */
    const bool is_misaligned = a->caller == SP_CALLS_PYTORCHS_OP && a->has_highest &&
                               a->q->size[LENGTH].value != a->k->size[LENGTH].value;
    return sp_dtype_bytes(a->q->dtype) == 2 && !a->mask && !a->key_mask && !is_misaligned &&
           width == a->v->size[WIDTH].value && width <= WIDEST_FLASH_HEAD;
}

static bool suits_efficient(const sp_attention *a)
{
    const int multiple = (int)sp_max(1, EFFICIENT_ALIGNMENT_BYTES / sp_dtype_bytes(a->q->dtype));
    return sp_dtype_bytes(a->q->dtype) <= 4 && a->q->size[WIDTH].value % multiple == 0 &&
           a->v->size[WIDTH].value % multiple == 0 &&
           (a->caller == SP_CALLS_OUR_OP || !a->is_grouped);
}

sp_attention_kernel sp_attention_kernel_of(const sp_builder *b, const sp_attention *a)
{
    if (a->caller == SP_CALLS_FLEX && !sp_arg_flag(b, "is_compiled"))
        return SP_ATTENTION_UNFUSED_FLEX;
    if (a->caller == SP_CALLS_FLEX || a->caller == SP_CALLS_FLASH_KERNEL ||
        a->caller == SP_CALLS_CUDNN_KERNEL)
        return SP_ATTENTION_FLASH;
    if (a->caller == SP_CALLS_EFFICIENT_KERNEL)
        return SP_ATTENTION_EFFICIENT;
    if (a->is_capped || a->q->rank != 4 || a->k->rank != 4 || a->v->rank != 4 ||
        !sp_size_same(a->q->size[0], a->k->size[0]))
        return SP_ATTENTION_MATH;
    if (b->call->device == SP_GPU && a->caller != SP_CALLS_CPU_KERNEL)
        return suits_flash(a)       ? SP_ATTENTION_FLASH
               : suits_efficient(a) ? SP_ATTENTION_EFFICIENT
                                    : SP_ATTENTION_MATH;
    const bool is_fused = sp_size_same(a->q->size[WIDTH], a->v->size[WIDTH]) &&
                          !(a->mask && a->mask->requires_grad) &&
                          !(a->drops && b->call->device == SP_CPU);
    return is_fused ? SP_ATTENTION_CPU_FLASH : SP_ATTENTION_MATH;
}

bool sp_attention_runs_in_tiles(const sp_attention *a, sp_attention_kernel kernel)
{
    const bool is_causal = a->has_highest && a->highest.value == 0;
    const bool has_window = kernel == SP_ATTENTION_EFFICIENT && is_causal &&
                            a->v->size[WIDTH].value <= WIDEST_WINDOWED_HEAD;
    return kernel != SP_ATTENTION_FLASH && (a->segments || (a->has_lowest && !has_window));
}

/* Of key or value, with each head as often as the query has it. */
static sp_factor_set repeated(const sp_attention *a, const sp_tensor *t)
{
    return sp_rule_factors_of(t) | (a->rows & ~sp_only(a->length));
}

static void add_repeats(sp_builder *b, const sp_attention *a, int copies, int life)
{
    if (!a->is_grouped)
        return;
    const int bytes = copies * sp_dtype_bytes(a->q->dtype);
    sp_rule_scratch(b, repeated(a, a->k), bytes, life);
    sp_rule_scratch(b, repeated(a, a->v), bytes, life);
}

/* The probabilities, and scaled copies of query and key. */
static void account_math(sp_builder *b, sp_attention *a)
{
    const sp_dtype accumulator = sp_accumulator_dtype(a->q->dtype);
    const sp_factor_set scores = sp_rule_factors_of(&a->scores);
    const int bytes = sp_dtype_bytes(accumulator);
    sp_rule_save_like(b, &a->scores, accumulator);
    sp_rule_intermediate(b, sp_rule_factors_of(a->q), bytes);
    sp_rule_intermediate(b, a->is_grouped ? repeated(a, a->k) : sp_rule_factors_of(a->k), bytes);
    if (a->is_grouped)
        sp_rule_intermediate(b, repeated(a, a->v), bytes);
    else
        sp_rule_save(a->v);
    /* Dropout's mask and its result. The CPU's mask is as wide as the scores. */
    if (a->drops && b->call->device != SP_ANY_DEVICE)
        sp_rule_intermediate(b, scores, bytes + (b->call->device == SP_GPU ? 1 : bytes));
    sp_rule_scratch(b, scores, sp_rule_has_backward(b) ? bytes : 2 * bytes, SP_SCRATCH_FORWARD);
    /* On CUDA, softmax's backward first multiplies its two operands. */
    sp_rule_scratch(b, scores, (b->call->device == SP_GPU ? 3 : 2) * bytes, SP_SCRATCH_BACKWARD);
}

/* The scores before and after their function, the probabilities, and the gradients of those. */
static void account_unfused_flex(sp_builder *b, const sp_attention *a)
{
    const sp_factor_set scores = sp_rule_factors_of(&a->scores);
    const int bytes = sp_dtype_bytes(sp_accumulator_dtype(a->q->dtype));
    sp_rule_scratch(b, scores, 4 * bytes, SP_SCRATCH_FORWARD);
    sp_rule_scratch(b, scores, 7 * bytes, SP_SCRATCH_BACKWARD);
}

/* A tile's mask, as booleans and as numbers. Forward joins the tiles' results, and backward pads
 * each tile's gradients to the whole. */
static void account_tiles(sp_builder *b, const sp_attention *a)
{
    const int bytes = sp_dtype_bytes(a->q->dtype);
    const int64_t length = a->q->size[LENGTH].value;
    const int tile = sp_rule_factor(b, sp_constant(sp_min(length, SP_QUERY_TILE)), SP_FACTOR_WHOLE);
    const sp_factor_set batch = a->key_mask || a->segments ? sp_rule_factors_of_dim(a->y, 0) : 0;
    const sp_factor_set mask = batch | sp_only(tile) | sp_only(a->keys);
    sp_rule_scratch(b, mask, 2 + bytes, SP_SCRATCH_FORWARD);
    sp_rule_scratch(b, mask, 2 + bytes, SP_SCRATCH_BACKWARD);
    if (length <= SP_QUERY_TILE)
        return;
    sp_rule_temporary_like(b, a->y, a->y->dtype);
    sp_rule_scratch(b, sp_rule_factors_of(a->k), bytes, SP_SCRATCH_BACKWARD);
    sp_rule_scratch(b, sp_rule_factors_of(a->v), bytes, SP_SCRATCH_BACKWARD);
}

/* Both of CUDA's kernels sum the query's gradient in float32, and give each of the query's heads
 * its own gradients of key and value. The efficient one needs its own key and value too. */
static void account_cuda(sp_builder *b, const sp_attention *a, sp_attention_kernel kernel)
{
    const bool repeats = kernel == SP_ATTENTION_EFFICIENT;
    /* Flash pads each document, at worst to twice the rows in all. */
    sp_rule_scratch(b, sp_rule_factors_of(a->q), a->segments && !repeats ? 8 : 4,
                    SP_SCRATCH_BACKWARD);
    sp_rule_scratch(b, a->rows, 4, SP_SCRATCH_BACKWARD);
    add_repeats(b, a, 1 + repeats, SP_SCRATCH_BACKWARD);
    if (repeats)
        add_repeats(b, a, 1, SP_SCRATCH_FORWARD);
    if (a->mask && a->mask->requires_grad)
        sp_rule_scratch(b, sp_rule_factors_of(&a->scores), sp_dtype_bytes(a->q->dtype),
                        SP_SCRATCH_BACKWARD);
}

/* The kernel gets only a tile's queries, and the keys in their band. */
static void shrink_to_tile(sp_builder *b, const sp_attention *a, int first_scratch,
                           int64_t most_keys)
{
    const int64_t queries = sp_min(a->q->size[LENGTH].value, SP_QUERY_TILE);
    int64_t keys = sp_min(a->k->size[LENGTH].value, most_keys);
    if (a->has_lowest && a->has_highest)
        keys = (int64_t)fmax(1, fmin((double)keys, (double)a->highest.value -
                                                       (double)a->lowest.value + (double)queries));
    const int whole[] = {a->length, a->keys};
    const int parts[] = {sp_rule_factor(b, sp_constant(queries), SP_FACTOR_WHOLE),
                         sp_rule_factor(b, sp_constant(keys), SP_FACTOR_WHOLE)};
    for (int s = first_scratch; s < b->scratch.count; s++)
        for (int i = 0; i < 2; i++)
            if (b->scratch.items[s].factors & sp_only(whole[i]))
                b->scratch.items[s].factors ^= sp_only(whole[i]) | sp_only(parts[i]);
}

int64_t sp_key_tile(bool is_gpu)
{
    return is_gpu ? 4096 : SP_QUERY_TILE;
}

int sp_bytes_of_score(sp_dtype dtype, bool is_capped, bool is_backward)
{
    const int bytes = sp_dtype_bytes(dtype), wide = sp_dtype_bytes(sp_accumulator_dtype(dtype));
    return (1 + is_backward) * wide + (is_capped && bytes < wide ? bytes : 0);
}

/* The scores of a tile, and its values or their gradients for each of the query's heads. */
static void account_products(sp_builder *b, const sp_attention *a)
{
    const int first_scratch = b->scratch.count;
    const sp_dtype dtype = a->q->dtype;
    for (int is_backward = 0; is_backward < 2; is_backward++) {
        const int life = is_backward ? SP_SCRATCH_BACKWARD : SP_SCRATCH_FORWARD;
        sp_rule_scratch(b, sp_rule_factors_of(&a->scores),
                        sp_bytes_of_score(dtype, a->is_capped, is_backward), life);
        sp_rule_scratch(b, repeated(a, a->v), sp_dtype_bytes(dtype), life);
    }
    shrink_to_tile(b, a, first_scratch, sp_key_tile(b->call->device == SP_GPU));
}

/* The runtime's attention_blocks.py joins key and value, and adds up in float32 at least. Where no
 * kernel is fused, it holds the scores of one tile. */
static void account_blocks(sp_builder *b, const sp_attention *a, sp_attention_kernel kernel)
{
    const int bytes = sp_dtype_bytes(a->q->dtype);
    const int wide = sp_dtype_bytes(sp_accumulator_dtype(a->q->dtype));
    const sp_tensor *keys[] = {a->k, a->v};
    for (int i = 0; i < SP_COUNT_OF(keys); i++) {
        sp_rule_scratch(b, sp_rule_factors_of(keys[i]), bytes, SP_SCRATCH_FORWARD);
        sp_rule_scratch(b, sp_rule_factors_of(keys[i]), bytes + wide, SP_SCRATCH_BACKWARD);
    }
    sp_rule_scratch(b, sp_rule_factors_of(a->y), wide, SP_SCRATCH_FORWARD);
    sp_rule_scratch(b, sp_rule_factors_of(a->q), wide, SP_SCRATCH_BACKWARD);
    const int first_scratch = b->scratch.count;
    sp_attention by_documents = *a;
    by_documents.segments = NULL;
    if (kernel == SP_ATTENTION_FLASH || kernel == SP_ATTENTION_EFFICIENT)
        account_cuda(b, &by_documents, kernel);
    if (kernel == SP_ATTENTION_MATH)
        account_products(b, a);
    else if (a->has_lowest && kernel != SP_ATTENTION_FLASH)
        shrink_to_tile(b, a, first_scratch, INT64_MAX);
}

void sp_attention_account_memory(sp_builder *b, sp_attention *a, sp_attention_kernel kernel)
{
    if (kernel == SP_ATTENTION_MATH && !a->is_merged) {
        account_math(b, a);
        return;
    }
    a->q->rule.saved = a->k->rule.saved = a->v->rule.saved = a->y->rule.saved = true;
    if (kernel == SP_ATTENTION_UNFUSED_FLEX) {
        account_unfused_flex(b, a);
        return;
    }
    b->rule->kernel = SP_KERNEL_FUSED_ATTENTION;
    b->rule->result_order = SP_ORDER_HEADS_INSIDE;
    if (b->outputs.count == 1)
        sp_rule_scratch(b, a->rows, sp_dtype_bytes(sp_accumulator_dtype(a->q->dtype)),
                        SP_SCRATCH_SAVED);
    if (a->is_merged) {
        account_blocks(b, a, kernel);
        return;
    }
    if (a->mask && a->mask->dtype == SP_BOOL)
        sp_rule_intermediate(b, sp_rule_factors_of(a->mask), sp_dtype_bytes(a->q->dtype));
    else
        sp_rule_save(a->mask);
    const int first_scratch = b->scratch.count;
    if (kernel != SP_ATTENTION_CPU_FLASH)
        account_cuda(b, a, kernel);
    if (!a->segments && sp_attention_runs_in_tiles(a, kernel))
        shrink_to_tile(b, a, first_scratch, INT64_MAX);
    /* Some need tiles only for a slice of the queries, or for segments that are out of order. */
    if (a->segments || (a->has_lowest && kernel != SP_ATTENTION_FLASH) ||
        (a->key_mask && a->has_highest && kernel == SP_ATTENTION_CPU_FLASH))
        account_tiles(b, a);
}
