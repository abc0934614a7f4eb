/* Parses schemas, which are our own text, and checks callers' arguments against them. */
#include "daemon/planner/ops/schema.h"

#include "base/checked.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#define KIND(name) (1U << SP_ARG_##name)
#define NUMBERS (KIND(BOOL) | KIND(INT) | KIND(FLOAT))

static const sp_parameter_type types[] = {
    {"Tensor", "a tensor", SP_ARG_TENSOR, KIND(TENSOR) | NUMBERS},
    {"Scalar", "a number", SP_ARG_NONE, NUMBERS},
    {"int", "an integer", SP_ARG_INT, KIND(INT) | KIND(BOOL)},
    {"SymInt", "an integer", SP_ARG_INT, KIND(INT) | KIND(BOOL)},
    {"float", "a number", SP_ARG_FLOAT, NUMBERS},
    {"bool", "true or false", SP_ARG_BOOL, KIND(BOOL) | KIND(INT)},
    {"str", "a string", SP_ARG_STRING, KIND(STRING)},
    {"ScalarType", "a dtype", SP_ARG_DTYPE, KIND(DTYPE)},
    {"Device", "a device", SP_ARG_DEVICE, KIND(DEVICE) | KIND(STRING)},
    {"Layout", "a layout", SP_ARG_LAYOUT, KIND(LAYOUT)},
    {"MemoryFormat", "a memory format", SP_ARG_MEMORY_FORMAT, KIND(MEMORY_FORMAT)},
    {"Generator", "null", SP_ARG_NONE, 0},
};

static bool skip(const char **at, const char *word)
{
    const size_t length = strlen(word);
    if (strncmp(*at, word, length) != 0)
        return false;
    *at += length;
    return true;
}

static void read_until(const char **at, const char *stops, char *word, size_t capacity)
{
    const size_t length = strcspn(*at, stops);
    assert(length < capacity);
    memcpy(word, *at, length);
    word[length] = '\0';
    *at += length;
}

static sp_argument read_number(const char **at)
{
    char *integer_end, *real_end;
    const int64_t integer = strtoll(*at, &integer_end, 10);
    const double real = strtod(*at, &real_end);
    *at = real_end;
    if (integer_end == real_end)
        return (sp_argument){.kind = SP_ARG_INT, .integer = sp_constant(integer)};
    return (sp_argument){.kind = SP_ARG_FLOAT, .real = real};
}

static sp_argument read_default(const char **at, sp_parameter *parameter)
{
    if (skip(at, "None"))
        return (sp_argument){.kind = SP_ARG_NONE};
    if (skip(at, "True"))
        return (sp_argument){.kind = SP_ARG_BOOL, .flag = true};
    if (skip(at, "False"))
        return (sp_argument){.kind = SP_ARG_BOOL};
    if (skip(at, "long"))
        return (sp_argument){.kind = SP_ARG_DTYPE, .dtype = SP_INT64};
    if (skip(at, "contiguous_format"))
        return (sp_argument){.kind = SP_ARG_MEMORY_FORMAT, .text = "contiguous_format"};
    if (skip(at, "'")) {
        read_until(at, "'", parameter->default_text, sizeof parameter->default_text);
        skip(at, "'");
        return (sp_argument){.kind = SP_ARG_STRING, .text = parameter->default_text};
    }
    if (!skip(at, "["))
        return read_number(at);
    int count = 0;
    for (; !skip(at, "]"); skip(at, ", ")) {
        assert(count < SP_COUNT_OF(parameter->default_items));
        parameter->default_items[count++] = read_number(at);
    }
    return (sp_argument){.kind = SP_ARG_LIST, .list = {count, parameter->default_items}};
}

static void read_parameter(const char **at, sp_parameter *parameter)
{
    char type[16];
    read_until(at, "?[ ", type, sizeof type);
    for (int i = 0; i < SP_COUNT_OF(types) && !parameter->type; i++)
        if (strcmp(types[i].name, type) == 0)
            parameter->type = &types[i];
    assert(parameter->type);
    parameter->optional_items = skip(at, "?[");
    parameter->is_list = parameter->optional_items || skip(at, "[");
    if (parameter->is_list && !skip(at, "]")) {
        parameter->length = **at - '0';
        *at += 2;
    }
    parameter->optional = skip(at, "?");
    skip(at, " ");
    read_until(at, "=,)", parameter->name, sizeof parameter->name);
    parameter->has_default = skip(at, "=");
    if (parameter->has_default)
        parameter->default_value = read_default(at, parameter);
}

int sp_schema_parse(const char *text, sp_parameter parameters[SP_MAX_PARAMETERS])
{
    int count = 0;
    for (skip(&text, "("); *text != ')'; skip(&text, ", ")) {
        assert(count < SP_MAX_PARAMETERS);
        skip(&text, "*, ");
        read_parameter(&text, &parameters[count++]);
    }
    return count;
}

/* Whether `value` suits the type. Gives it the type's own kind, so that equal calls look equal. */
static bool convert(const sp_parameter_type *type, const sp_call *call, sp_argument *value)
{
    if (!(type->accepted >> value->kind & 1))
        return false;
    if (value->kind == SP_ARG_TENSOR)
        return value->operand >= 0 && value->operand < call->operand_count;
    const bool is_constant = value->kind == SP_ARG_INT && !value->integer.expr;
    if (type->kind == SP_ARG_FLOAT && is_constant)
        *value = (sp_argument){.kind = SP_ARG_FLOAT, .real = (double)value->integer.value};
    else if (type->kind == SP_ARG_FLOAT && value->kind == SP_ARG_BOOL)
        *value = (sp_argument){.kind = SP_ARG_FLOAT, .real = value->flag};
    else if (type->kind == SP_ARG_INT && value->kind == SP_ARG_BOOL)
        *value = (sp_argument){.kind = SP_ARG_INT, .integer = sp_constant(value->flag)};
    else if (type->kind == SP_ARG_BOOL && value->kind == SP_ARG_INT)
        *value = (sp_argument){.kind = SP_ARG_BOOL, .flag = value->integer.value != 0};
    else if (type->kind == SP_ARG_DEVICE)
        value->kind = SP_ARG_DEVICE;
    return true;
}

static bool convert_list(sp_arena *arena, const sp_parameter *parameter, const sp_call *call,
                         sp_argument *value)
{
    const bool repeated = value->kind != SP_ARG_LIST;
    if (repeated && !parameter->length)
        return false;
    const int count = repeated ? parameter->length : value->list.count;
    sp_argument *items = SP_NEW(arena, sp_argument, count);
    for (int i = 0; i < count; i++) {
        items[i] = repeated ? *value : value->list.items[i];
        items[i].name = NULL;
        const bool is_hole = items[i].kind == SP_ARG_NONE && parameter->optional_items;
        if (!is_hole && !convert(parameter->type, call, &items[i]))
            return false;
    }
    *value = (sp_argument){.kind = SP_ARG_LIST, .list = {count, items}};
    return true;
}

static int position_of(sp_schema schema, const char *name)
{
    for (int i = 0; i < schema.count; i++)
        if (strcmp(schema.parameters[i].name, name) == 0)
            return i;
    return -1;
}

static bool place_arguments(sp_schema schema, const sp_call *call, const sp_argument **given,
                            sp_error *error)
{
    for (int i = 0; i < call->argument_count; i++) {
        const char *name = call->arguments[i].name;
        const int position = name && *name ? position_of(schema, name) : i;
        if (position < 0)
            return sp_fail(error, SP_INVALID, "there is no argument '%s'; the op takes %s", name,
                           sp_op_schema(call->op));
        if (position >= schema.count)
            return sp_fail(error, SP_INVALID, "too many arguments; the op takes %s",
                           sp_op_schema(call->op));
        if (given[position])
            return sp_fail(error, SP_INVALID, "argument '%s' is given twice",
                           schema.parameters[position].name);
        given[position] = &call->arguments[i];
    }
    return true;
}

bool sp_schema_bind(sp_arena *arena, sp_schema schema, sp_call *call, sp_error *error)
{
    const sp_argument *given[SP_MAX_PARAMETERS] = {0};
    if (!place_arguments(schema, call, given, error))
        return false;
    sp_argument *bound = SP_NEW(arena, sp_argument, schema.count);
    for (int i = 0; i < schema.count; i++) {
        const sp_parameter *parameter = &schema.parameters[i];
        if (!given[i] && !parameter->has_default && !parameter->optional)
            return sp_fail(error, SP_INVALID, "argument '%s' is missing", parameter->name);
        bound[i] = given[i] ? *given[i] : parameter->default_value;
        const bool suits = bound[i].kind == SP_ARG_NONE ? parameter->optional
                           : parameter->is_list ? convert_list(arena, parameter, call, &bound[i])
                                                : convert(parameter->type, call, &bound[i]);
        if (!suits)
            return sp_fail(error, SP_INVALID, "argument '%s' must be %s%s", parameter->name,
                           parameter->is_list ? "a list, each item " : "",
                           parameter->type->described);
        bound[i].name = parameter->name;
    }
    call->arguments = bound;
    call->argument_count = schema.count;
    return true;
}
