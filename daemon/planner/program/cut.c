#include "daemon/planner/program/cut.h"

static bool sections_are_equal(const sp_rule_tensor *bound)
{
    for (int s = 1; s < bound->section_count; s++)
        if (bound->sections[s] != bound->sections[0])
            return false;
    return true;
}

/* How often a dimension's factors repeat along it: once for each of its sections, if those are
 * equal. 0 if they are not. */
static int64_t repeats_of(const sp_rule_tensor *bound, int dim)
{
    if (bound->section_count == 0 || bound->section_dim != dim)
        return 1;
    return sections_are_equal(bound) ? bound->section_count : 0;
}

bool sp_piece_of_cut(const sp_instruction *step, const sp_rule_tensor *bound, sp_dim_cut cut,
                     int64_t extent, sp_factor_piece *piece, int64_t *major)
{
    const sp_dim_factors *dim = &bound->dim[cut.dim];
    int64_t before = repeats_of(bound, cut.dim);
    if (before == 0)
        return false;
    /* Round -1 stands for the sections, which no loop slices. */
    for (int i = -1; i < dim->count; i++) {
        const int64_t through = i < 0 ? before : before * step->factor_sizes[dim->factor[i]];
        if (through <= cut.outer) {
            before = through;
            continue;
        }
        if (through % cut.outer != 0)
            return false;
        const int64_t left = through / cut.outer;
        if (left < extent && extent % left == 0)
            *major = left;
        if (i < 0 || left % extent != 0 || cut.outer % before != 0)
            return false;
        *piece = (sp_factor_piece){dim->factor[i], cut.outer / before, left / extent};
        return true;
    }
    return false;
}

/* How many runs of its factor `i` dimension `d` has. */
static int64_t runs_before(const sp_instruction *step, const sp_rule_tensor *bound, int d, int i)
{
    int64_t before = repeats_of(bound, d);
    for (int j = 0; j < i; j++)
        before *= step->factor_sizes[bound->dim[d].factor[j]];
    return before;
}

sp_dim_cut sp_start_of_piece(const sp_instruction *step, const sp_rule_tensor *bound,
                             sp_factor_piece piece)
{
    for (int d = 0; d < bound->rank; d++)
        for (int i = 0; i < bound->dim[d].count; i++)
            if (bound->dim[d].factor[i] == piece.factor)
                return (sp_dim_cut){d, runs_before(step, bound, d, i) * piece.outer};
    return (sp_dim_cut){.dim = -1};
}

bool sp_cut_of_piece(const sp_instruction *step, const sp_rule_tensor *bound,
                     const sp_local_tensor *tensor, sp_factor_piece piece, sp_dim_cut *cut)
{
    *cut = (sp_dim_cut){.dim = -1};
    for (int d = 0; d < bound->rank; d++) {
        const sp_dim_factors *dim = &bound->dim[d];
        for (int i = 0; i < dim->count; i++) {
            if (dim->factor[i] != piece.factor)
                continue;
            const int64_t before = runs_before(step, bound, d, i);
            const int64_t through = before * step->factor_sizes[piece.factor];
            if (cut->dim >= 0 || through == 0 || tensor->size[d] == 0 ||
                tensor->size[d] % through != 0 || tensor->ragged >> d & 1)
                return false;
            *cut = (sp_dim_cut){d, before * piece.outer, tensor->size[d] / through * piece.inner};
        }
    }
    return true;
}

static bool rewrite_allows(const sp_instruction *step, const sp_rewrite *rewrite,
                           sp_factor_piece piece)
{
    if (rewrite->kind == SP_REWRITE_RANDOM)
        return false;
    if (!(rewrite->factors >> piece.factor & 1))
        return true;
    switch (rewrite->kind) {
    case SP_REWRITE_LOCAL_SHAPE:
    case SP_REWRITE_RESHAPE:
    case SP_REWRITE_SCALE_ARGUMENT:
    case SP_REWRITE_ADD_ONCE:
    case SP_REWRITE_MEAN:
        return true;
    case SP_REWRITE_OFFSET_ARGUMENT:
    case SP_REWRITE_CAUSAL_OFFSET:
        /* One offset describes only one unbroken range. */
        return piece.outer == 1 && !(step->shifted >> piece.factor & 1);
    case SP_REWRITE_CLASS_LOSS:
        /* Rows, which the targets have too, but not classes. */
        for (int d = 0; d < step->rule->operands[1].rank; d++) {
            const sp_dim_factors *dim = &step->rule->operands[1].dim[d];
            if (dim->count == 1 && dim->factor[0] == piece.factor)
                return step->rule->operands[1].rank < step->rule->operands[0].rank;
        }
        return false;
    default:
        return false;
    }
}

bool sp_piece_is_sliceable(const sp_program *program, const sp_instruction *step,
                           sp_factor_piece piece)
{
    const sp_rule *rule = step->rule;
    const sp_factor_kind kind = rule->factors[piece.factor].kind;
    if (step->barrier || (kind != SP_FACTOR_PASS && kind != SP_FACTOR_REDUCE))
        return false;
    for (int r = 0; r < rule->rewrite_count; r++)
        if (!rewrite_allows(step, &rule->rewrites[r], piece))
            return false;
    sp_dim_cut cut;
    for (int o = 0; o < step->operand_count; o++)
        if (!sp_cut_of_piece(step, &rule->operands[o], &program->tensors[step->operands[o]], piece,
                             &cut))
            return false;
    for (int o = 0; o < step->output_count; o++)
        if (!sp_cut_of_piece(step, &rule->outputs[o], &program->tensors[step->outputs[o]], piece,
                             &cut) ||
            (cut.dim >= 0) != (kind == SP_FACTOR_PASS))
            return false;
    return true;
}

int sp_seeds_of_step(const sp_program *program, int step, sp_seed *seeds, int room)
{
    const sp_instruction *seeded = &program->steps[step];
    int count = 0;
    for (int factor = 0; factor < seeded->rule->factor_count && count < room; factor++) {
        seeds[count] = (sp_seed){step, {factor, 1, 1}, seeded->factor_sizes[factor]};
        count +=
            seeds[count].extent > 1 && sp_piece_is_sliceable(program, seeded, seeds[count].piece);
    }
    return count;
}

int sp_seeds_of_parts(const sp_program *program, sp_seed whole, int64_t major, sp_seed *seeds,
                      int room)
{
    if (major <= 1)
        return 0;
    const int64_t minor = whole.extent / major;
    const sp_factor_piece piece = whole.piece;
    const sp_seed parts[] = {{whole.step, {piece.factor, piece.outer, piece.inner * minor}, major},
                             {whole.step, {piece.factor, piece.outer * major, piece.inner}, minor}};
    int count = 0;
    for (int i = 0; i < 2 && count < room; i++)
        if (sp_piece_is_sliceable(program, &program->steps[whole.step], parts[i].piece))
            seeds[count++] = parts[i];
    return count;
}
