/* Diagonals, and linear algebra on each matrix of a batch. */
#include "daemon/planner/ops/builder.h"

static sp_size diagonal_length(sp_builder *b, sp_size rows, sp_size columns, sp_size offset)
{
    const sp_size zero = sp_constant(0);
    rows = sp_plus(b, rows, sp_size_min(b->symbols, offset, zero));
    columns = sp_minus(b, columns, sp_size_max(b->symbols, offset, zero));
    return sp_size_max(b->symbols, sp_size_min(b->symbols, rows, columns), zero);
}

/* Adds the dimensions of x's diagonals to `diagonals`. */
static void bind_diagonals(sp_builder *b, sp_tensor *x, sp_tensor *diagonals)
{
    const int row = sp_arg_dim(b, "dim1", x->rank), column = sp_arg_dim(b, "dim2", x->rank);
    sp_require(b, row != column, "dim1 and dim2 must differ");
    for (int d = 0; d < x->rank; d++)
        if (d != row && d != column)
            sp_rule_pass(b, x, d, d + 1, diagonals);
    sp_rule_resize(b, x, row, diagonals,
                   diagonal_length(b, x->size[row], x->size[column], sp_arg_size(b, "offset")));
    sp_rule_dim(b, x, column, SP_FACTOR_WHOLE);
}

static void diagonal_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    bind_diagonals(b, x, sp_rule_output(b, x->dtype));
    sp_rule_view(b, x, SP_ALIAS_STRIDED);
}

static void diagonal_scatter_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *part = sp_arg_at(b, 1), diagonals = {.name = "the diagonals"};
    bind_diagonals(b, x, &diagonals);
    sp_require_rank(b, part, diagonals.rank, diagonals.rank);
    for (int d = 0; d < part->rank; d++)
        sp_rule_align(b, part, d, &diagonals, d);
    sp_rule_output_like(b, x, x->dtype);
    sp_rule_linear(b, x, part);
}

/* x's last dimension becomes the diagonal of the result's dimensions `row` and `column`. */
static void embed(sp_builder *b, sp_tensor *x, int row, int column, int64_t offset)
{
    sp_tensor *y = sp_rule_output(b, x->dtype);
    const sp_size shift = sp_constant(offset), length = x->size[x->rank - 1];
    const sp_size side = offset < 0 ? sp_minus(b, length, shift) : sp_plus(b, length, shift);
    sp_require(b, row != column, "dim1 and dim2 must differ");
    for (int d = 0, next = 0; d <= x->rank; d++) {
        if (d == row || d == column)
            sp_rule_extend(b, y, side);
        else
            sp_rule_carry(b, x, next++, y, SP_FACTOR_PASS);
    }
    sp_rule_linear(b, x);
}

static void embed_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    embed(b, x, sp_arg_dim(b, "dim1", x->rank + 1), sp_arg_dim(b, "dim2", x->rank + 1),
          sp_arg_int(b, "offset"));
}

static void diag_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require_rank(b, x, 1, 2);
    if (x->rank == 1) {
        embed(b, x, 0, 1, sp_arg_int(b, "diagonal"));
        return;
    }
    sp_rule_resize(b, x, 0, sp_rule_output(b, x->dtype),
                   diagonal_length(b, x->size[0], x->size[1], sp_arg_size(b, "diagonal")));
    sp_rule_linear(b, x);
}

static void trace_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require_rank(b, x, 2, 2);
    sp_rule_output(b, sp_is_floating(x->dtype) ? x->dtype : SP_INT64);
    sp_rule_linear(b, x);
}

static sp_tensor *matrices(sp_builder *b, bool square)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require_floating(b, x);
    sp_require_rank(b, x, 2, SP_MAX_RANK);
    if (square)
        sp_require_size(b, x, x->rank - 1, x->size[x->rank - 2]);
    sp_rule_save(x);
    return x;
}

/* The variant has a base-8 digit for each result, the first lowest. */
typedef enum part { NUMBER = 1, STATUS, VALUES, LEFT, RIGHT, SQUARE } part;
#define PARTS(first, second, third) ((first) | (second) << 3 | (third) << 6)

/* Of m x n matrices with k = min(m, n): k values, an m x k left part, a k x n right part. */
static void decomposition_rule(sp_builder *b)
{
    const bool square = (b->variant & 7) != LEFT && b->variant != VALUES;
    sp_tensor *x = matrices(b, square), batch = {0};
    const sp_size m = x->size[x->rank - 2], n = x->size[x->rank - 1];
    const sp_size k = sp_size_min(b->symbols, m, n);
    const bool full = sp_arg_flag(b, "full_matrices"), complete = sp_arg_is(b, "mode", "complete");
    sp_require(b, !sp_arg_is(b, "mode", "r"), "mode must be 'reduced' or 'complete'");
    sp_rule_no_empty_shard(b, sp_rule_pass(b, x, 0, x->rank - 2, &batch));
    x->rule.saved = b->variant == NUMBER || b->variant == VALUES;
    for (unsigned parts = b->variant; parts; parts >>= 3) {
        const part kind = (part)(parts & 7);
        const sp_dtype dtype = kind == VALUES ? sp_real_dtype(x->dtype) : x->dtype;
        sp_tensor *y = sp_rule_output_like(b, &batch, kind == STATUS ? SP_INT32 : dtype);
        y->rule.saved = kind != STATUS;
        if (kind == VALUES)
            sp_rule_extend(b, y, k);
        if (kind < LEFT)
            continue;
        sp_rule_extend(b, y, kind != RIGHT || complete ? m : full ? n : k);
        sp_rule_extend(b, y, kind != LEFT ? n : full || complete ? m : k);
    }
}

enum { MAY_BE_VECTORS = 1 };

/* Solves A X = B, or X A = B. Each column of B, or each row, is solved by itself. */
static void solve_rule(sp_builder *b)
{
    sp_tensor *both[] = {matrices(b, true), sp_arg_at(b, 1)}, *a = both[0], *given = both[1];
    sp_tensor *y = sp_rule_output(b, a->dtype);
    const sp_size side = a->size[a->rank - 1];
    sp_require_same_dtype(b, given, a);
    bool vectors = b->variant & MAY_BE_VECTORS && (given->rank == 1 || given->rank == a->rank - 1);
    for (int d = 0; vectors && given->rank > 1 && d < given->rank; d++)
        vectors = sp_equal(b, given->size[d], a->size[d]);
    sp_require_rank(b, given, vectors ? 1 : 2, SP_MAX_RANK);
    if (vectors) {
        sp_rule_pass(b, a, 0, a->rank - 2, y);
        sp_rule_extend(b, y, side);
        sp_rule_align_broadcast(b, given, y);
    } else {
        const int solved = given->rank - (sp_arg_flag(b, "left") ? 2 : 1);
        sp_require_size(b, given, solved, side);
        sp_rule_broadcast(b, both, 2, 2, y);
        for (int d = given->rank - 2; d < given->rank; d++)
            sp_rule_carry(b, given, d, y, d == solved ? SP_FACTOR_WHOLE : SP_FACTOR_PASS);
        /* Shards of B could have just the shape that reads as vectors. */
        if (b->variant & MAY_BE_VECTORS && given->rank == a->rank - 1)
            sp_rule_keep_whole(b, SP_ALL_FACTORS);
    }
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    sp_rule_save(y);
    sp_rule_linear(b, given);
}

static const sp_op_row rows[] = {
    {"diagonal(Tensor self, int offset=0, int dim1=0, int dim2=1)", diagonal_rule,
     .copying = "diagonal_copy"},
    {"linalg_diagonal(Tensor A, *, int offset=0, int dim1=-2, int dim2=-1)", diagonal_rule},
    {"diagonal_scatter(Tensor self, Tensor src, int offset=0, int dim1=0, int dim2=1)",
     diagonal_scatter_rule},
    {"diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1)", embed_rule},
    {"diag(Tensor self, int diagonal=0)", diag_rule},
    {"trace(Tensor self)", trace_rule},
    {"inverse(Tensor self)", decomposition_rule, SQUARE},
    {"linalg_inv(Tensor A)", decomposition_rule, SQUARE},
    {"linalg_inv_ex(Tensor A, *, bool check_errors=False)", decomposition_rule,
     PARTS(SQUARE, STATUS, 0)},
    {"linalg_matrix_exp(Tensor self)", decomposition_rule, SQUARE},
    {"linalg_cholesky(Tensor self, *, bool upper=False)", decomposition_rule, SQUARE},
    {"linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False)",
     decomposition_rule, PARTS(SQUARE, STATUS, 0)},
    {"det(Tensor self)", decomposition_rule, NUMBER},
    {"logdet(Tensor self)", decomposition_rule, NUMBER},
    {"linalg_det(Tensor A)", decomposition_rule, NUMBER},
    {"linalg_eigh(Tensor self, str UPLO='L')", decomposition_rule, PARTS(VALUES, SQUARE, 0)},
    {"linalg_svdvals(Tensor A, *, str? driver=None)", decomposition_rule, VALUES},
    {"linalg_svd(Tensor A, bool full_matrices=True, *, str? driver=None)", decomposition_rule,
     PARTS(LEFT, VALUES, RIGHT)},
    {"linalg_qr(Tensor A, str mode='reduced')", decomposition_rule, PARTS(LEFT, RIGHT, 0)},
    {"linalg_solve(Tensor A, Tensor B, *, bool left=True)", solve_rule, MAY_BE_VECTORS},
    {"linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True, bool "
     "unitriangular=False)",
     solve_rule},
};
SP_FAMILY(matrices, "Diagonals and linear algebra", rows);
