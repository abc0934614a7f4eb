#include "base/parse.h"

#include "base/checked.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef struct unit {
    const char *name;
    int64_t scale;
} unit;

/* A decimal number: digits / divisor. */
typedef struct decimal {
    int64_t digits, divisor;
    int exponent;
} decimal;

static const char *skip_spaces(const char *text)
{
    static const char no_break_space[] = "\u00a0";
    for (;;) {
        if (isspace((unsigned char)*text))
            text++;
        else if (strncmp(text, no_break_space, sizeof no_break_space - 1) == 0)
            text += sizeof no_break_space - 1;
        else
            return text;
    }
}

static bool is_word(const char *text, const char *word)
{
    text = skip_spaces(text);
    return strncasecmp(text, word, strlen(word)) == 0 && !*skip_spaces(text + strlen(word));
}

/* Returns what follows the number, or NULL. Unlike strtod it is exact and ignores the locale. */
static const char *scan_decimal(const char *text, decimal *number)
{
    *number = (decimal){.divisor = 1};
    bool any = false, fraction = false;
    for (; isdigit((unsigned char)*text) || (*text == '.' && !fraction); text++) {
        if (*text == '.') {
            fraction = true;
            continue;
        }
        any = true;
        int64_t digits, divisor;
        if (sp_checked_mul(number->digits, 10, &digits) &&
            sp_checked_add(digits, *text - '0', &digits) &&
            sp_checked_mul(number->divisor, fraction ? 10 : 1, &divisor))
            *number = (decimal){digits, divisor};
        else if (!fraction)
            return NULL;
    }
    if (tolower((unsigned char)*text) == 'e') {
        char *end;
        const long exponent = strtol(text + 1, &end, 10);
        if (end > text + 1 && !isspace((unsigned char)text[1])) {
            number->exponent = (int)sp_max(-400, sp_min(exponent, 400));
            text = end;
        }
    }
    return any ? text : NULL;
}

/* A number and its unit, in units of scale 1. */
static bool scan_amount(const char *text, const unit *units, int unit_count, long double *amount)
{
    decimal number;
    const char *rest = scan_decimal(skip_spaces(text), &number);
    for (int i = 0; rest && i < unit_count; i++) {
        if (is_word(rest, units[i].name)) {
            *amount = (long double)number.digits * units[i].scale * powl(10, number.exponent) /
                      number.divisor;
            return true;
        }
    }
    return false;
}

/* clang-format off */
#define BYTE_UNITS(letter, decimal_scale, shift) \
    {letter "B", decimal_scale}, {letter "iB", INT64_C(1) << (shift)}, \
    {letter "i", INT64_C(1) << (shift)}, {letter, INT64_C(1) << (shift)}
/* clang-format on */

bool sp_parse_bytes(const char *text, int64_t *bytes, sp_error *error)
{
    static const unit units[] = {
        {"", 1},
        {"B", 1},
        {"bytes", 1},
        BYTE_UNITS("K", 1000, 10),
        BYTE_UNITS("M", 1000000, 20),
        BYTE_UNITS("G", 1000000000, 30),
        BYTE_UNITS("T", 1000000000000, 40),
        BYTE_UNITS("P", 1000000000000000, 50),
    };
    long double amount;
    if (!scan_amount(text, units, SP_COUNT_OF(units), &amount))
        return sp_fail(error, SP_INVALID,
                       "'%.80s' is not a size; write it like 80GiB, 1.5GB, 512MiB or 4096", text);
    if (!(amount < 0x1p63L))
        return sp_fail(error, SP_INVALID, "the size '%.80s' is too large", text);
    *bytes = (int64_t)amount;
    return true;
}

bool sp_parse_seconds(const char *text, double *seconds, sp_error *error)
{
    static const unit units[] = {{"", 1000}, {"s", 1000},  {"sec", 1000},  {"seconds", 1000},
                                 {"ms", 1},  {"m", 60000}, {"min", 60000}, {"h", 3600000}};
    long double milliseconds;
    if (!scan_amount(text, units, SP_COUNT_OF(units), &milliseconds) || !(milliseconds < 1e15L))
        return sp_fail(error, SP_INVALID,
                       "'%.80s' is not a time; write it like 10, 2.5s, 500ms or 5min", text);
    *seconds = (double)(milliseconds / 1000);
    return true;
}

bool sp_parse_int(const char *text, int64_t least, int64_t most, int64_t *value, sp_error *error)
{
    const char *start = skip_spaces(text);
    char *end;
    errno = 0;
    const long long parsed = strtoll(start, &end, 10);
    if (end == start || *skip_spaces(end))
        return sp_fail(error, SP_INVALID, "'%.80s' is not a whole number", text);
    if (errno || parsed < least || parsed > most)
        return sp_fail(error, SP_INVALID, "%.80s is not between %lld and %lld", start,
                       (long long)least, (long long)most);
    *value = parsed;
    return true;
}

bool sp_parse_bool(const char *text, bool *value, sp_error *error)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    for (int i = 0; i < SP_COUNT_OF(words); i++) {
        if (is_word(text, words[i])) {
            *value = i % 2;
            return true;
        }
    }
    return sp_fail(error, SP_INVALID, "'%.80s' is neither true nor false", text);
}

static const char *skip_axis_separator(const char *text)
{
    static const char times_sign[] = "\u00d7";
    if (strncmp(text, times_sign, sizeof times_sign - 1) == 0)
        return skip_spaces(text + sizeof times_sign - 1);
    return *text && strchr("xX,*", *text) ? skip_spaces(text + 1) : text;
}

bool sp_parse_mesh(const char *text, int64_t sizes[SP_PARSED_MESH_AXES], int *axes, sp_error *error)
{
    const char *at = skip_spaces(text);
    const char *closing = *at == '(' ? ")" : *at == '[' ? "]" : "";
    at = skip_spaces(at + strlen(closing));
    int count = 0;
    bool ended = false;
    while (!ended && isdigit((unsigned char)*at)) {
        if (count == SP_PARSED_MESH_AXES)
            return sp_fail(error, SP_INVALID, "mesh '%.80s' has more than %d axes", text,
                           SP_PARSED_MESH_AXES);
        char *end;
        sizes[count] = strtoll(at, &end, 10);
        if (sizes[count] < 1 || sizes[count] > INT32_MAX)
            return sp_fail(error, SP_INVALID, "mesh '%.80s': axis %d %s", text, count,
                           sizes[count] < 1 ? "needs at least 1 device" : "is too large");
        count++;
        at = skip_axis_separator(skip_spaces(end));
        /* Python writes a tuple of one as "(8,)". */
        ended = is_word(*closing ? at : end, closing);
    }
    if (!ended)
        return sp_fail(error, SP_INVALID, "'%.80s' is not a mesh; write it like 8, 2x4 or 4x4x8",
                       text);
    *axes = count;
    return true;
}

char *sp_trimmed(sp_arena *arena, const char *text)
{
    text = skip_spaces(text);
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1]))
        length--;
    return sp_strndup(arena, text, length);
}
