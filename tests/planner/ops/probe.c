/* Shows tests what the rules say, beyond what the daemon's answers tell.
 *
 *   op-probe --table    a line for each op: name, schema, family, twin, autocast
 *   op-probe            a line for each call on stdin, in the form of `shardplan meta --calls` */
#include "base/json_writer.h"
#include "daemon/planner/ops/ops.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <yajl/yajl_tree.h>

typedef struct probe {
    sp_arena *arena;
    SP_LIST(const sp_meta *) operands;
} probe;

static yajl_val member(yajl_val object, const char *key)
{
    const char *path[] = {key, NULL};
    return yajl_tree_get(object, path, yajl_t_any);
}

static sp_argument read_tensor(probe *p, yajl_val tensor)
{
    sp_meta *meta = SP_NEW(p->arena, sp_meta, 1);
    yajl_val shape = member(tensor, "shape");
    for (size_t d = 0; d < shape->u.array.len && d < SP_MAX_RANK; d++)
        meta->shape.dim[meta->shape.rank++] = sp_constant(shape->u.array.values[d]->u.number.i);
    meta->dtype = sp_dtype_parse(member(tensor, "dtype")->u.string);
    meta->requires_grad = YAJL_IS_TRUE(member(tensor, "requires_grad"));
    *SP_PUSH(p->arena, &p->operands) = meta;
    return (sp_argument){.kind = SP_ARG_TENSOR, .operand = p->operands.count - 1};
}

static sp_argument read_tagged(probe *p, const char *tag, yajl_val value)
{
    if (strcmp(tag, "tensor") == 0)
        return read_tensor(p, value);
    if (strcmp(tag, "dtype") == 0)
        return (sp_argument){.kind = SP_ARG_DTYPE, .dtype = sp_dtype_parse(value->u.string)};
    if (strcmp(tag, "float") == 0)
        return (sp_argument){.kind = SP_ARG_FLOAT, .real = strtod(value->u.string, NULL)};
    return (sp_argument){.kind = strcmp(tag, "device") == 0   ? SP_ARG_DEVICE
                                 : strcmp(tag, "layout") == 0 ? SP_ARG_LAYOUT
                                                              : SP_ARG_MEMORY_FORMAT,
                         .text = value->u.string};
}

static sp_argument read_argument(probe *p, yajl_val value)
{
    if (YAJL_IS_TRUE(value) || YAJL_IS_FALSE(value))
        return (sp_argument){.kind = SP_ARG_BOOL, .flag = YAJL_IS_TRUE(value)};
    if (YAJL_IS_INTEGER(value))
        return (sp_argument){.kind = SP_ARG_INT, .integer = sp_constant(value->u.number.i)};
    if (YAJL_IS_NUMBER(value))
        return (sp_argument){.kind = SP_ARG_FLOAT, .real = value->u.number.d};
    if (YAJL_IS_STRING(value))
        return (sp_argument){.kind = SP_ARG_STRING, .text = value->u.string};
    if (YAJL_IS_OBJECT(value))
        return read_tagged(p, value->u.object.keys[0], value->u.object.values[0]);
    if (!YAJL_IS_ARRAY(value))
        return (sp_argument){.kind = SP_ARG_NONE};
    sp_argument *items = SP_NEW(p->arena, sp_argument, value->u.array.len);
    for (size_t i = 0; i < value->u.array.len; i++)
        items[i] = read_argument(p, value->u.array.values[i]);
    return (sp_argument){.kind = SP_ARG_LIST, .list = {(int)value->u.array.len, items}};
}

static bool infer(probe *p, yajl_val line, sp_inferred *inferred, sp_error *error)
{
    yajl_val given = member(line, "args");
    sp_argument *arguments = SP_NEW(p->arena, sp_argument, given->u.object.len);
    for (size_t i = 0; i < given->u.object.len; i++) {
        arguments[i] = read_argument(p, given->u.object.values[i]);
        arguments[i].name = given->u.object.keys[i];
    }
    sp_call call = {sp_op_find(member(line, "op")->u.string),
                    (int)given->u.object.len,
                    p->operands.count,
                    arguments,
                    p->operands.items,
                    true};
    if (!call.op)
        return sp_fail(error, SP_UNSUPPORTED, "no rule");
    return sp_op_bind(p->arena, &call, error) &&
           sp_op_infer(p->arena, sp_symbols_create(p->arena), &call, inferred, error);
}

static void write_results(sp_json *json, const sp_inferred *inferred)
{
    sp_json_begin_array(json, "out");
    for (int i = 0; i < inferred->output_count; i++) {
        const sp_meta *meta = &inferred->outputs[i];
        sp_json_begin_object(json, NULL);
        sp_json_begin_array(json, "shape");
        for (int d = 0; d < meta->shape.rank; d++)
            sp_json_int(json, NULL, meta->shape.dim[d].expr ? -1 : meta->shape.dim[d].value);
        sp_json_end_array(json);
        sp_json_string(json, "dtype", sp_dtype_name(meta->dtype));
        sp_json_bool(json, "requires_grad", meta->requires_grad);
        sp_json_end_object(json);
    }
    if (inferred->scalar) {
        sp_json_begin_object(json, NULL);
        sp_json_int(json, "scalar", inferred->scalar->integer.value);
        sp_json_end_object(json);
    }
    sp_json_end_array(json);
}

static double points_of(const sp_rule *rule, sp_factor_set factors)
{
    double points = 1;
    for (int f = 0; f < rule->factor_count; f++)
        if (factors >> f & 1)
            points *= (double)rule->factors[f].size.value;
    return points;
}

static void write_rule(sp_json *json, const sp_rule *rule)
{
    static const char *const aliases[] = {"none", "view", "strided", "if_dense"};
    sp_json_double(json, "flops", rule->flops);
    sp_json_string(json, "alias", aliases[rule->alias]);
    sp_json_begin_array(json, "saved"); /* operands, then outputs */
    for (int i = 0; i < rule->operand_count; i++)
        sp_json_bool(json, NULL, rule->operands[i].saved);
    for (int i = 0; i < rule->output_count; i++)
        sp_json_bool(json, NULL, rule->outputs[i].saved);
    sp_json_end_array(json);
    double hidden = 0;
    for (int i = 0; i < rule->scratch_count; i++)
        if (rule->scratch[i].life == SP_SCRATCH_SAVED)
            hidden += points_of(rule, rule->scratch[i].factors) * rule->scratch[i].element_bytes;
    sp_json_double(json, "hidden_bytes", hidden);
    bool splits = false;
    for (int f = 0; f < rule->factor_count; f++)
        splits |= rule->factors[f].kind != SP_FACTOR_WHOLE && rule->factors[f].size.value > 1;
    sp_json_bool(json, "splits", splits);
}

static void answer(sp_arena *arena, const char *text)
{
    yajl_val line = yajl_tree_parse(text, NULL, 0);
    probe p = {arena};
    sp_inferred inferred;
    sp_error error = {SP_INVALID, "not JSON"};
    sp_json *json = sp_json_create(arena, false);
    sp_json_begin_object(json, NULL);
    if (line && infer(&p, line, &inferred, &error)) {
        write_results(json, &inferred);
        write_rule(json, inferred.rule);
    } else {
        sp_json_string(json, "error", error.message);
    }
    sp_json_end_object(json);
    fputs(sp_json_text(json), stdout);
    yajl_tree_free(line);
}

static void describe(sp_arena *arena, const sp_op *op)
{
    static const char *const autocasts[] = {"none", "lower", "float32", "widest"};
    const sp_op *twin = sp_op_functional_twin(op);
    sp_json *json = sp_json_create(arena, false);
    sp_json_begin_object(json, NULL);
    sp_json_string(json, "op", sp_op_name(op));
    sp_json_string(json, "schema", sp_op_schema(op));
    sp_json_string(json, "family", sp_op_family(op));
    sp_json_string(json, "twin", twin ? sp_op_name(twin) : "");
    sp_json_string(json, "autocast", autocasts[sp_op_autocast(op)]);
    sp_json_end_object(json);
    fputs(sp_json_text(json), stdout);
}

int main(int argc, char **argv)
{
    const bool lists_table = argc > 1 && strcmp(argv[1], "--table") == 0;
    sp_arena *arena = sp_arena_create(0);
    char *line = NULL;
    size_t capacity = 0;
    for (int i = 0; lists_table && i < sp_op_count(); i++)
        describe(arena, sp_op_at(i));
    while (!lists_table && getline(&line, &capacity, stdin) > 0) {
        answer(arena, line);
        sp_arena_reset(arena);
    }
    free(line);
    sp_arena_destroy(arena);
    return 0;
}
