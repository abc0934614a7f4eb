#include "base/dtype.h"

#include "base/checked.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define TRAITS(constant, name, number, bytes, class) [constant] = {name, bytes, class},
static const struct {
    const char *name;
    int bytes;
    sp_dtype_class class;
} traits[SP_DTYPE_END] = {SP_DTYPES(TRAITS)};

static const struct {
    const char *name;
    sp_dtype dtype;
} short_names[] = {
    {"bf16", SP_BFLOAT16}, {"fp16", SP_FLOAT16},   {"f16", SP_FLOAT16},   {"half", SP_FLOAT16},
    {"fp32", SP_FLOAT32},  {"f32", SP_FLOAT32},    {"float", SP_FLOAT32}, {"fp64", SP_FLOAT64},
    {"f64", SP_FLOAT64},   {"double", SP_FLOAT64}, {"long", SP_INT64},    {"i64", SP_INT64},
    {"int", SP_INT32},     {"i32", SP_INT32},      {"short", SP_INT16},
};

bool sp_dtype_is_known(long number)
{
    return number > 0 && number < SP_DTYPE_END && traits[number].name;
}

const char *sp_dtype_name(sp_dtype dtype)
{
    return traits[dtype].name;
}

int sp_dtype_bytes(sp_dtype dtype)
{
    return traits[dtype].bytes;
}

sp_dtype_class sp_dtype_class_of(sp_dtype dtype)
{
    return traits[dtype].class;
}

static bool spells(const char *typed, size_t length, const char *name)
{
    return name && strlen(name) == length && strncasecmp(typed, name, length) == 0;
}

sp_dtype sp_dtype_parse(const char *name)
{
    name += strspn(name, " \t");
    if (strncasecmp(name, "torch.", 6) == 0)
        name += 6;
    size_t length = strlen(name);
    while (length && isspace((unsigned char)name[length - 1]))
        length--;
    for (int dtype = 0; dtype < SP_DTYPE_END; dtype++)
        if (spells(name, length, traits[dtype].name))
            return (sp_dtype)dtype;
    for (int i = 0; i < SP_COUNT_OF(short_names); i++)
        if (spells(name, length, short_names[i].name))
            return short_names[i].dtype;
    return SP_NO_DTYPE;
}
