#include "proto/scalar.h"

#include "base/parse.h"
#include "base/suggest.h"
#include "proto/field.h"

#include <ctype.h>
#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>

bool sp_names_match_loosely(const char *a, const char *b)
{
    for (;; a++, b++) {
        a += strspn(a, " _-");
        b += strspn(b, " _-");
        if (tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return false;
        if (!*a)
            return true;
    }
}

static bool counts_bytes(const ProtobufCFieldDescriptor *field)
{
    return strstr(field->name, "bytes");
}

static bool parse_real(const ProtobufCFieldDescriptor *field, const char *text, double *value,
                       sp_error *error)
{
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    char *end;
    errno = 0;
    *value = strtod_l(text, &end, plain);
    const bool overflows = errno == ERANGE && isinf(*value);
    freelocale(plain);
    if (end != text && !end[strspn(end, " \t")])
        return !overflows || sp_fail(error, SP_INVALID, "%.80s is too large", text);
    int64_t bytes;
    if (!counts_bytes(field) || !sp_parse_bytes(text, &bytes, error))
        return sp_fail(error, SP_INVALID, "'%.80s' is not a number", text);
    *value = (double)bytes;
    return true;
}

/* Also takes 8.0 and 1e9, as other programs write whole numbers. */
static bool parse_integer(const ProtobufCFieldDescriptor *field, const char *text, int64_t least,
                          int64_t most, int64_t *value, sp_error *error)
{
    if (sp_parse_int(text, least, most, value, error))
        return true;
    double real;
    sp_error as_real;
    if (!parse_real(field, text, &real, &as_real))
        return counts_bytes(field) && sp_parse_bytes(text, value, error);
    if (real != floor(real) || fabs(real) > 0x1p53 || real < (double)least || real > (double)most)
        return false;
    *value = (int64_t)real;
    return true;
}

static bool parse_uint64(const ProtobufCFieldDescriptor *field, const char *text, uint64_t *value,
                         sp_error *error)
{
    char *end;
    errno = 0;
    *value = strtoull(text, &end, 10);
    if (isdigit((unsigned char)*text) && !*end && !errno)
        return true;
    return parse_integer(field, text, 0, INT64_MAX, (int64_t *)value, error);
}

static bool ends_loosely_with(const char *name, const char *typed)
{
    for (const char *tail = strchr(name, '_'); tail; tail = strchr(tail + 1, '_'))
        if (sp_names_match_loosely(tail, typed))
            return true;
    return false;
}

/* The value's name, its number, or the end of just one name: "float32" for DTYPE_FLOAT32. */
static bool parse_enum(sp_arena *arena, const ProtobufCEnumDescriptor *type, const char *text,
                       int *value, sp_error *error)
{
    sp_suggestion suggestion = {text};
    int endings = 0;
    for (unsigned i = 0; i < type->n_values; i++) {
        if (sp_names_match_loosely(type->values[i].name, text)) {
            *value = type->values[i].value;
            return true;
        }
        if (ends_loosely_with(type->values[i].name, text)) {
            *value = type->values[i].value;
            endings++;
        }
    }
    if (endings == 1)
        return true;
    int64_t number;
    if (sp_parse_int(text, INT32_MIN, INT32_MAX, &number, error)) {
        *value = (int)number;
        return true;
    }
    for (unsigned i = 0; i < type->n_values; i++)
        sp_suggestion_offer(&suggestion, type->values[i].name);
    return sp_fail(error, SP_INVALID, "'%.80s' is not a %s%s", text, type->short_name,
                   sp_suggestion_text(arena, &suggestion));
}

static bool parse_base64(sp_arena *arena, const char *text, ProtobufCBinaryData *bytes,
                         sp_error *error)
{
    static const char digits[] = SP_BASE64_DIGITS;
    *bytes = (ProtobufCBinaryData){.data = sp_alloc(arena, strlen(text), 1)};
    uint32_t pending = 0;
    for (int bits = 0; text[strspn(text, "=")]; text++) {
        const char *digit = strchr(digits, *text == '-' ? '+' : *text == '_' ? '/' : *text);
        if (!digit)
            return sp_fail(error, SP_INVALID, "not base64");
        pending = pending << 6 | (uint32_t)(digit - digits);
        bits += 6;
        if (bits >= 8) {
            bits -= 8;
            bytes->data[bytes->len++] = (uint8_t)(pending >> bits);
        }
    }
    return true;
}

bool sp_scalar_parse(sp_arena *arena, const ProtobufCFieldDescriptor *field, char *text,
                     void *value, sp_error *error)
{
    int64_t integer = 0;
    double real = 0;
    bool truth = false, done = false;
    switch (sp_field_storage_of(field)) {
    case SP_FIELD_INT32:
        done = parse_integer(field, text, INT32_MIN, INT32_MAX, &integer, error);
        *(int32_t *)value = (int32_t)integer;
        return done;
    case SP_FIELD_UINT32:
        done = parse_integer(field, text, 0, UINT32_MAX, &integer, error);
        *(uint32_t *)value = (uint32_t)integer;
        return done;
    case SP_FIELD_INT64:
        return parse_integer(field, text, INT64_MIN, INT64_MAX, value, error);
    case SP_FIELD_UINT64:
        return parse_uint64(field, text, value, error);
    case SP_FIELD_FLOAT:
        done = parse_real(field, text, &real, error);
        *(float *)value = (float)real;
        return done;
    case SP_FIELD_DOUBLE:
        return parse_real(field, text, value, error);
    case SP_FIELD_BOOL:
        done = sp_parse_bool(text, &truth, error);
        *(protobuf_c_boolean *)value = truth;
        return done;
    case SP_FIELD_ENUM:
        return parse_enum(arena, field->descriptor, text, value, error);
    case SP_FIELD_STRING:
        *(char **)value = text;
        return true;
    case SP_FIELD_BYTES:
        return parse_base64(arena, text, value, error);
    case SP_FIELD_MESSAGE:
        break;
    }
    return sp_fail(error, SP_INVALID, "expected an object {...}, not '%.80s'", text);
}
