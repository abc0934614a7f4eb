#include "daemon/planner/solve/elimination/algebra.h"

#include "base/checked.h"
#include "daemon/planner/solve/crew.h"

#include <math.h>

/* A shorter vector is searched faster than its result is looked up. */
enum { FIRST_SLOTS = 1024, SHORTEST_REMEMBERED = 24, TERMS_WORTH_A_THREAD = 1 << 22 };

sp_algebra *sp_algebra_create(sp_arena *arena)
{
    const sp_algebra algebra = {{{sp_arena_child(arena)}, {arena}}, {arena}, sp_min_plus_kernel()};
    return sp_copy(arena, &algebra, 1, sizeof algebra);
}

void sp_algebra_forget(sp_algebra *algebra)
{
    sp_arena *arena = sp_algebra_arena(algebra, false);
    sp_arena_reset(arena);
    algebra->shelves[false] = (sp_shelf){arena};
    algebra->packing_bytes = 0;
}

/* A run looks up each of its steps, which the general sp_intern_table makes three times slower. */
static sp_recalled *find_slot(const sp_shelf *shelf, const sp_recalled *key)
{
    uint64_t hash = (uint64_t)key->detail;
    for (int i = 0; i < 3; i++)
        hash = (hash ^ hash >> 29 ^ (uintptr_t)key->operands[i]) * UINT64_C(0x9E3779B97F4A7C15);
    for (size_t at = hash >> 32;; at++) {
        sp_recalled *slot = &shelf->slots[at & (shelf->slot_count - 1)];
        if (!slot->operands[0] ||
            (slot->operands[0] == key->operands[0] && slot->operands[1] == key->operands[1] &&
             slot->operands[2] == key->operands[2] && slot->detail == key->detail))
            return slot;
    }
}

static void grow(sp_shelf *shelf)
{
    const sp_shelf old = *shelf;
    const size_t count = old.slot_count ? 4 * old.slot_count : FIRST_SLOTS;
    shelf->slots = SP_NEW(shelf->arena, sp_recalled, count);
    shelf->slot_count = count;
    for (size_t at = 0; at < old.slot_count; at++)
        if (old.slots[at].operands[0])
            *find_slot(shelf, &old.slots[at]) = old.slots[at];
}

void **sp_algebra_recall(sp_algebra *algebra, bool lasts, sp_algebra_operation operation,
                         const void *a, const void *b, const void *c, int64_t detail)
{
    sp_shelf *shelf = &algebra->shelves[lasts];
    if (2 * shelf->used >= shelf->slot_count)
        grow(shelf);
    const sp_recalled key = {{a, b, c}, detail * SP_ALGEBRA_OPERATIONS + operation};
    sp_recalled *slot = find_slot(shelf, &key);
    if (!slot->operands[0]) {
        *slot = key;
        shelf->used++;
    }
    algebra->work += SP_LOOKUP_STEPS;
    return &slot->result;
}

sp_cost_table *sp_cost_table_new(sp_algebra *algebra, bool lasts, int rows, int columns)
{
    sp_arena *arena = sp_algebra_arena(algebra, lasts);
    const int stride = (int)sp_ceil_div(columns, SP_FLOAT_LANES) * SP_FLOAT_LANES;
    const int64_t count = sp_ceil_div(rows, SP_ROWS_AT_ONCE) * SP_ROWS_AT_ONCE * stride;
    sp_cost_table *table = SP_NEW(arena, sp_cost_table, 1);
    *table = (sp_cost_table){rows, columns, stride, 1, lasts, SP_NEW(arena, float, count)};
    algebra->work += count * SP_ENTRY_STEPS;
    return table;
}

sp_cost_vector *sp_cost_vector_new(sp_algebra *algebra, bool lasts, int count)
{
    sp_cost_vector *vector = sp_alloc(sp_algebra_arena(algebra, lasts), 1,
                                      sizeof *vector + sizeof(double) * (size_t)count);
    vector->count = count;
    vector->lasts = lasts;
    algebra->work += (int64_t)count * SP_ENTRY_STEPS;
    return vector;
}

static const sp_cost_vector *join_vectors(sp_algebra *algebra, sp_algebra_operation operation,
                                          const sp_cost_vector *a, const sp_cost_vector *b)
{
    const bool lasts = a->lasts && b->lasts;
    void **known = sp_algebra_recall(algebra, lasts, operation, a, b, NULL, 0);
    if (*known)
        return *known;
    sp_cost_vector *joined = *known = sp_cost_vector_new(algebra, lasts, a->count);
    joined->roundings = (int)sp_max(a->roundings, b->roundings);
    for (int i = 0; i < a->count; i++) {
        const double x = a->entries[i], y = b->entries[i];
        joined->entries[i] = operation == SP_ADD_VECTORS ? x + y : x < y ? x : y;
    }
    return joined;
}

static const sp_cost_table *join_tables(sp_algebra *algebra, sp_algebra_operation operation,
                                        const sp_cost_table *a, const sp_cost_table *b)
{
    const bool lasts = a->lasts && b->lasts;
    void **known = sp_algebra_recall(algebra, lasts, operation, a, b, NULL, 0);
    if (*known)
        return *known;
    sp_cost_table *joined = *known = sp_cost_table_new(algebra, lasts, a->rows, a->columns);
    joined->roundings = (int)sp_max(a->roundings, b->roundings) + (operation == SP_ADD_TABLES);
    const size_t count = (size_t)a->rows * (size_t)a->stride;
    for (size_t i = 0; i < count; i++) {
        const float x = a->entries[i], y = b->entries[i];
        joined->entries[i] = operation == SP_ADD_TABLES ? x + y : x < y ? x : y;
    }
    return joined;
}

const sp_cost_vector *sp_add_vectors(sp_algebra *algebra, const sp_cost_vector *a,
                                     const sp_cost_vector *b)
{
    return a && b ? join_vectors(algebra, SP_ADD_VECTORS, a, b) : NULL;
}

const sp_cost_table *sp_add_tables(sp_algebra *algebra, const sp_cost_table *a,
                                   const sp_cost_table *b)
{
    return a && b ? join_tables(algebra, SP_ADD_TABLES, a, b) : NULL;
}

const sp_cost_vector *sp_least_of_vectors(sp_algebra *algebra, const sp_cost_vector *a,
                                          const sp_cost_vector *b)
{
    return !a || a == b ? b : !b ? a : join_vectors(algebra, SP_LEAST_OF_VECTORS, a, b);
}

const sp_cost_table *sp_least_of_tables(sp_algebra *algebra, const sp_cost_table *a,
                                        const sp_cost_table *b)
{
    return !a || a == b ? b : !b ? a : join_tables(algebra, SP_LEAST_OF_TABLES, a, b);
}

static int other_count(sp_table_view view)
{
    return view.transposed ? view.table->rows : view.table->columns;
}

const sp_cost_vector *sp_eliminate_leaf(sp_algebra *algebra, const sp_cost_vector *own,
                                        sp_table_view view)
{
    const sp_cost_table *table = view.table;
    const bool lasts = table->lasts && (!own || own->lasts);
    void **known = sp_algebra_recall(algebra, lasts, SP_LEAF, table, own, NULL, view.transposed);
    if (*known)
        return *known;
    sp_cost_vector *least = *known = sp_cost_vector_new(algebra, lasts, other_count(view));
    least->roundings = (int)sp_max(own ? own->roundings : 0, table->roundings);
    double *restrict entries = least->entries;
    const int count = least->count, own_count = view.transposed ? table->columns : table->rows;
    for (int j = 0; j < count; j++)
        entries[j] = INFINITY;
    for (int k = 0; k < own_count; k++) {
        const double addend = own ? own->entries[k] : 0;
        if (addend == INFINITY)
            continue;
        for (int j = 0; j < count; j++) {
            const double sum = addend + sp_view_entry(view, k, j);
            entries[j] = sum < entries[j] ? sum : entries[j];
        }
    }
    algebra->work += (int64_t)table->rows * table->columns;
    return least;
}

/* Some columns of a view, as the kernel reads them, and the rows that allow any of them. */
typedef struct strip {
    float *entries;
    int *terms;
    int count;
} strip;

/* Past the view's last column it repeats that column. `added` may be NULL. */
static inline void pack(strip *packed, int width, sp_table_view view, int first,
                        const sp_cost_vector *added, int depth)
{
    const ptrdiff_t stride = view.table->stride, last = other_count(view) - 1;
    const ptrdiff_t down = view.transposed ? 1 : stride, across = view.transposed ? stride : 1;
    ptrdiff_t offsets[SP_FLOAT_LANES];
    for (int j = 0; j < width; j++)
        offsets[j] = sp_min(first + j, last) * across;
    int count = 0;
    for (ptrdiff_t k = 0; k < depth; k++) {
        const float *from = view.table->entries + k * down;
        const float addend = added ? (float)added->entries[k] : 0;
        float *restrict to = packed->entries + k * width, least = INFINITY;
        for (int j = 0; j < width; j++) {
            to[j] = from[offsets[j]] + addend;
            least = to[j] < least ? to[j] : least;
        }
        packed->terms[count] = (int)k;
        count += least < INFINITY;
    }
    packed->count = count;
}

static char *packing_room(sp_algebra *algebra, size_t bytes)
{
    if (bytes > algebra->packing_bytes) {
        algebra->packing = sp_alloc(sp_algebra_arena(algebra, false), 2, bytes);
        algebra->packing_bytes = 2 * bytes;
    }
    return algebra->packing;
}

static strip carve_strip(char **room, int width, size_t depth)
{
    float *entries = (float *)*room;
    int *terms = (int *)(entries + depth * (size_t)width);
    *room = (char *)(terms + depth);
    return (strip){entries, terms};
}

/* The part of a product that one thread computes. */
typedef struct product_share {
    sp_min_plus_tile *kernel;
    const strip *left;
    strip right;
    sp_table_view second;
    int depth;
    sp_cost_table *product;
    atomic_int *next_column;
    int64_t work;
} product_share;

/* One strip of the right side stays in the nearest cache while all of the left side passes by. */
static bool multiply_strips(void *context, bool side_by_side, sp_error *error)
{
    (void)side_by_side, (void)error;
    product_share *share = context;
    const sp_cost_table *product = share->product;
    strip right = share->right;
    int64_t work = 0;
    for (int j; (j = atomic_fetch_add(share->next_column, SP_FLOAT_LANES)) < product->stride;) {
        pack(&right, SP_FLOAT_LANES, share->second, j, NULL, share->depth);
        const strip *left = share->left;
        for (int row = 0; row < product->rows; row += SP_ROWS_AT_ONCE, left++) {
            const strip *sparser = left->count < right.count ? left : &right;
            share->kernel(sp_table_row(product, row) + j, product->stride, left->entries,
                          right.entries, sparser->terms, sparser->count);
            work += (int64_t)sparser->count * SP_ROWS_AT_ONCE;
        }
    }
    share->work = work;
    return true;
}

static void multiply(sp_algebra *algebra, const sp_cost_vector *own, sp_table_view first,
                     sp_table_view second, sp_cost_table *product)
{
    const size_t depth = (size_t)sp_ceil_div(own->count, 4) * 4;
    const size_t blocks = (size_t)sp_ceil_div(product->rows, SP_ROWS_AT_ONCE);
    const size_t lanes =
        (size_t)SP_CREW_SIZE * (SP_FLOAT_LANES + 1) + blocks * (SP_ROWS_AT_ONCE + 1);
    char *room = packing_room(algebra, sizeof(float) * depth * lanes + sizeof(strip) * blocks);
    atomic_int next_column = 0;
    product_share shares[SP_CREW_SIZE];
    for (int i = 0; i < SP_CREW_SIZE; i++)
        shares[i] = (product_share){.kernel = algebra->kernel,
                                    .right = carve_strip(&room, SP_FLOAT_LANES, depth),
                                    .second = second,
                                    .depth = own->count,
                                    .product = product,
                                    .next_column = &next_column};
    strip *left = (strip *)room;
    room += sizeof(strip) * blocks;
    shares[0].left = shares[1].left = left;
    int64_t terms = 0;
    for (size_t b = 0; b < blocks; b++) {
        left[b] = carve_strip(&room, SP_ROWS_AT_ONCE, depth);
        pack(&left[b], SP_ROWS_AT_ONCE, first, (int)b * SP_ROWS_AT_ONCE, own, own->count);
        terms += (int64_t)left[b].count * SP_ROWS_AT_ONCE * product->stride;
    }
    sp_crew_run(multiply_strips, (void *const[]){&shares[0], &shares[1]},
                terms < TERMS_WORTH_A_THREAD ? 1 : algebra->threads, NULL);
    algebra->work += shares[0].work + shares[1].work;
    algebra->work += (int64_t)own->count * (product->rows + product->stride) * SP_ENTRY_STEPS;
}

const sp_cost_table *sp_eliminate_between(sp_algebra *algebra, const sp_cost_vector *own,
                                          sp_table_view first, sp_table_view second)
{
    const bool lasts = own->lasts && first.table->lasts && second.table->lasts;
    void **known = sp_algebra_recall(algebra, lasts, SP_BETWEEN, own, first.table, second.table,
                                     first.transposed * 2 + second.transposed);
    if (*known)
        return *known;
    sp_cost_table *product = *known =
        sp_cost_table_new(algebra, lasts, other_count(first), other_count(second));
    product->roundings =
        (int)sp_max(own->roundings, sp_max(first.table->roundings, second.table->roundings)) + 3;
    multiply(algebra, own, first, second, product);
    return product;
}

static sp_least_entry find_best(const sp_cost_vector *own, sp_table_view first, int i,
                                sp_table_view second, int j)
{
    sp_least_entry best = {0, INFINITY};
    for (int k = 0; k < own->count; k++) {
        const double cost = own->entries[k] + (first.table ? sp_view_entry(first, k, i) : 0) +
                            (second.table ? sp_view_entry(second, k, j) : 0);
        if (cost < best.cost)
            best = (sp_least_entry){k, cost};
    }
    return best;
}

sp_least_entry sp_best_between(sp_algebra *algebra, const sp_cost_vector *own, sp_table_view first,
                               int i, sp_table_view second, int j)
{
    if (own->count < SHORTEST_REMEMBERED) {
        algebra->work += SP_LOOKUP_STEPS;
        return find_best(own, first, i, second, j);
    }
    const int64_t place = (((int64_t)i << 24 | j) * 2 + first.transposed) * 2 + second.transposed;
    void **known =
        sp_algebra_recall(algebra, false, SP_BEST_BETWEEN, own, first.table, second.table, place);
    if (!*known) {
        const sp_least_entry best = find_best(own, first, i, second, j);
        *known = sp_copy(sp_algebra_arena(algebra, false), &best, 1, sizeof best);
        algebra->work += (int64_t)own->count * 4 * SP_ENTRY_STEPS;
    }
    return *(const sp_least_entry *)*known;
}
