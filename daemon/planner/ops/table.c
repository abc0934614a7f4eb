/* The table of ops, gathered from the families on first use and constant from then on. */
#include "daemon/planner/ops/table.h"

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_OPS = 1536, MAX_NAME = 72, PARAMETER_POOL = 5120 };

#define FAMILY_ADDRESS(name) &sp_##name##_family,
static const sp_op_rows *const families[] = {SP_FAMILIES(FAMILY_ADDRESS)};

/* Static, so that filling it cannot fail. */
static struct {
    int op_count, parameter_count;
    sp_op ops[MAX_OPS];
    const sp_op *by_name[MAX_OPS];
    char names[MAX_OPS][MAX_NAME];
    sp_parameter parameters[PARAMETER_POOL];
} table;

/* `spelling` starts with "mm" or "add.Tensor". */
static sp_op *add_op(const sp_op_rows *family, const sp_op_row *row, const char *spelling,
                     bool in_place)
{
    assert(table.op_count < MAX_OPS);
    assert(table.parameter_count + SP_MAX_PARAMETERS <= PARAMETER_POOL);
    char *name = table.names[table.op_count];
    const size_t length = strcspn(spelling, "(");
    snprintf(name, MAX_NAME, "aten.%.*s%s", (int)length, spelling,
             memchr(spelling, '.', length) ? "" : ".default");

    sp_parameter *parameters = &table.parameters[table.parameter_count];
    const int count = sp_schema_parse(strchr(row->schema, '('), parameters);
    table.parameter_count += count;
    if (in_place)
        memcpy(parameters[0].name, "self", sizeof "self");

    sp_op *op = &table.ops[table.op_count];
    *op = (sp_op){name, row, family, {count, parameters}};
    table.by_name[table.op_count++] = op;
    return op;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp((*(const sp_op *const *)a)->name, (*(const sp_op *const *)b)->name);
}

static void fill_table(void)
{
    for (int f = 0; f < SP_COUNT_OF(families); f++) {
        for (int i = 0; i < families[f]->count; i++) {
            const sp_op_row *row = &families[f]->rows[i];
            const sp_op *op = add_op(families[f], row, row->schema, false);
            if (row->in_place)
                add_op(families[f], row, row->in_place, true)->twin = op;
            if (row->copying)
                add_op(families[f], row, row->copying, false)->copies = true;
        }
    }
    qsort(table.by_name, (size_t)table.op_count, sizeof *table.by_name, compare_names);
}

int sp_op_count(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_table);
    return table.op_count;
}

const sp_op *sp_op_at(int index)
{
    return index >= 0 && index < sp_op_count() ? &table.ops[index] : NULL;
}

const sp_op *sp_op_find(const char *name)
{
    const sp_op wanted = {name}, *key = &wanted;
    const sp_op *const *found =
        bsearch(&key, table.by_name, (size_t)sp_op_count(), sizeof *table.by_name, compare_names);
    return found ? *found : NULL;
}

const char *sp_op_name(const sp_op *op)
{
    return op->name;
}

const char *sp_op_schema(const sp_op *op)
{
    return strchr(op->row->schema, '(');
}

const char *sp_op_family(const sp_op *op)
{
    return op->family ? op->family->title : "User's";
}

const sp_op *sp_op_functional_twin(const sp_op *op)
{
    return op->twin;
}

sp_autocast sp_op_autocast(const sp_op *op)
{
    return op->twin ? SP_AUTOCAST_NONE : op->row->autocast;
}

bool sp_op_bind(sp_arena *arena, sp_call *call, sp_error *error)
{
    return call->op->equation || sp_schema_bind(arena, call->op->schema, call, error);
}
