/* Layouts as text, both ways. docs/layouts.md has the notation. */
#include "daemon/planner/layout/layout.h"

#include "base/checked.h"
#include "base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

static const struct {
    const char *name;
    sp_reduction reduction;
} REDUCTIONS[] = {
    {"sum", SP_SUM}, {"mean", SP_MEAN}, {"min", SP_MIN}, {"max", SP_MAX}, {"avg", SP_MEAN}};

static void write_factor(sp_text *text, const sp_placement *split)
{
    sp_text_puts(text, "{");
    if (split->outer != 1)
        sp_text_printf(text, "%" PRId64 "*", split->outer);
    sp_text_puts(text, "_");
    if (split->inner != 1)
        sp_text_printf(text, "*%" PRId64, split->inner);
    sp_text_puts(text, "}");
}

static void write_dim(sp_text *text, const sp_layout *layout, int dim)
{
    int axes[SP_MAX_AXES];
    const int count = sp_layout_dim_axes(layout, dim, axes);
    sp_text_puts(text, count ? "S" : "R");
    for (int at = 0; at < count; at++) {
        const sp_placement *split = &layout->axis[axes[at]];
        const char digit = (char)('0' + axes[at]);
        sp_text_append(text, &digit, 1);
        if (at + 1 < count ? !sp_axis_in(sp_layout_factor_axes(layout, axes[at]), axes[at + 1])
                           : split->outer != 1 || split->inner != 1)
            write_factor(text, split);
    }
    if (count && layout->section_count && layout->section_dim == dim) {
        for (int index = 0; index < layout->section_count; index++)
            sp_text_printf(text, "%c%" PRId64, index ? '+' : '{', layout->section[index]);
        sp_text_puts(text, "}");
    }
}

const char *sp_layout_text(sp_arena *arena, const sp_layout *layout, int rank)
{
    sp_text text = {arena};
    for (int dim = 0; dim < rank; dim++)
        write_dim(&text, layout, dim);
    int last = -1;
    SP_EACH_AXIS (axis, sp_layout_axes(layout, SP_PARTIAL)) {
        const int reduction = layout->axis[axis].reduction;
        if (reduction != last)
            sp_text_printf(&text, "+P%s", reduction == SP_SUM ? "" : REDUCTIONS[reduction].name);
        sp_text_printf(&text, "%d", axis);
        last = reduction;
    }
    return sp_text_string(&text);
}

typedef struct parser {
    const char *at;
    const sp_mesh *mesh;
    sp_layout layout;
    int dims;
    sp_error *error;
} parser;

/* The next character that is no space, in lower case. */
static char peek(parser *p)
{
    while (isspace((unsigned char)*p->at))
        p->at++;
    return (char)tolower((unsigned char)*p->at);
}

static bool take(parser *p, char wanted)
{
    const bool found = peek(p) == wanted;
    p->at += found;
    return found;
}

static bool at_digit(parser *p)
{
    return isdigit((unsigned char)peek(p));
}

static bool expected(parser *p, const char *what)
{
    const char found = peek(p);
    if (!found)
        return sp_fail(p->error, SP_INVALID, "expected %s at the end", what);
    if (!isgraph((unsigned char)found))
        return sp_fail(p->error, SP_INVALID, "expected %s, not the byte 0x%02x", what,
                       (unsigned char)found);
    return sp_fail(p->error, SP_INVALID, "expected %s, not '%c'", what, *p->at);
}

static bool read_size(parser *p, int64_t *size)
{
    if (!at_digit(p))
        return expected(p, "a size");
    for (*size = 0; isdigit((unsigned char)*p->at); p->at++)
        if (!sp_checked_mul(*size, 10, size) || !sp_checked_add(*size, *p->at - '0', size))
            return sp_fail(p->error, SP_INVALID, "a size in braces is too large");
    return true;
}

/* One or more digits. Each axis gets `placement`, and splits get their order. */
static bool read_axes(parser *p, sp_placement placement, sp_axis_set *axes)
{
    if (!at_digit(p))
        return expected(p, "a mesh axis (as in S0 or +P1)");
    for (*axes = 0; at_digit(p); p->at++) {
        const int axis = *p->at - '0';
        if (axis >= p->mesh->axis_count)
            return sp_fail(p->error, SP_INVALID, "the mesh has no axis %d; its last is %d", axis,
                           p->mesh->axis_count - 1);
        if (p->layout.axis[axis].kind != SP_WHOLE)
            return sp_fail(p->error, SP_INVALID, "mesh axis %d is used twice", axis);
        if (placement.kind == SP_SPLIT)
            sp_layout_split(&p->layout, axis, placement.dim, 1, 1);
        else
            p->layout.axis[axis] = placement;
        *axes |= 1U << axis;
    }
    return true;
}

/* The rest of "{8+4+4}". */
static bool read_sections(parser *p, int64_t first)
{
    sp_layout *layout = &p->layout;
    if (layout->section_count)
        return sp_fail(p->error, SP_INVALID, "only one list of sections is allowed");
    layout->section_dim = p->dims;
    layout->section[layout->section_count++] = first;
    while (take(p, '+')) {
        if (layout->section_count == SP_LAYOUT_SECTIONS)
            return sp_fail(p->error, SP_INVALID, "there are more than the limit of %d sections",
                           SP_LAYOUT_SECTIONS);
        if (!read_size(p, &layout->section[layout->section_count++]))
            return false;
    }
    return true;
}

/* What stands in the braces after `axes`. */
static bool read_factor(parser *p, sp_axis_set axes)
{
    int64_t outer = 1, inner = 1;
    if (at_digit(p)) {
        if (!read_size(p, &outer))
            return false;
        if (!take(p, '*'))
            return read_sections(p, outer);
    }
    if (!take(p, '_'))
        return expected(p, "a factor such as {3*_} or sections such as {8+4+4}");
    if (take(p, '*') && !read_size(p, &inner))
        return false;
    SP_EACH_AXIS (axis, axes) {
        p->layout.axis[axis].outer = outer;
        p->layout.axis[axis].inner = inner;
    }
    return true;
}

static bool read_split(parser *p)
{
    do {
        sp_axis_set axes = 0;
        if (!read_axes(p, (sp_placement){.kind = SP_SPLIT, .dim = (int16_t)p->dims}, &axes))
            return false;
        if (take(p, '{') && !(read_factor(p, axes) && (take(p, '}') || expected(p, "'}'"))))
            return false;
    } while (at_digit(p));
    return true;
}

static bool read_partial(parser *p)
{
    if (!take(p, 'p'))
        return expected(p, "P after '+'");
    sp_placement partial = {SP_PARTIAL, SP_SUM};
    for (int index = 0; index < SP_COUNT_OF(REDUCTIONS) && peek(p); index++) {
        const size_t length = strlen(REDUCTIONS[index].name);
        if (strncasecmp(p->at, REDUCTIONS[index].name, length) == 0) {
            partial.reduction = (int16_t)REDUCTIONS[index].reduction;
            p->at += length;
            break;
        }
    }
    SP_EACH_AXIS (axis, sp_layout_axes(&p->layout, SP_PARTIAL)) {
        if (p->layout.axis[axis].reduction != partial.reduction)
            return sp_fail(p->error, SP_INVALID, "its pending reductions must be of one kind");
    }
    sp_axis_set axes;
    return read_axes(p, partial, &axes);
}

static bool read_layout(parser *p)
{
    for (; peek(p) && peek(p) != '+'; p->dims++) {
        if (p->dims == SP_MAX_RANK)
            return sp_fail(p->error, SP_INVALID, "it has more than the limit of %d dimensions",
                           SP_MAX_RANK);
        if (!take(p, 'r') && !(take(p, 's') ? read_split(p) : expected(p, "R or S")))
            return false;
    }
    while (take(p, '+'))
        if (!read_partial(p))
            return false;
    return !peek(p) || expected(p, "'+' or the end");
}

/* Each factor must divide the dimension, and lie inside those before it. */
static bool check_factors(const sp_layout *layout, int dim, int64_t length, sp_error *error)
{
    int axes[SP_MAX_AXES];
    const int count = sp_layout_dim_axes(layout, dim, axes);
    for (int at = 0; at < count; at++) {
        const sp_placement *split = &layout->axis[axes[at]];
        int64_t around;
        if (!sp_checked_mul(split->outer, split->inner, &around) || !around || length % around)
            return sp_fail(error, SP_INVALID,
                           "the factors around axis %d do not divide dimension %d, of size "
                           "%" PRId64,
                           axes[at], dim, length);
        if (around != 1 && layout->section_count && layout->section_dim == dim)
            return sp_fail(error, SP_INVALID, "dimension %d has both sections and factors", dim);
        if (!at || !length || sp_axis_in(sp_layout_factor_axes(layout, axes[at]), axes[at - 1]))
            continue;
        if (split->outer % (length / layout->axis[axes[at - 1]].inner))
            return sp_fail(error, SP_INVALID,
                           "axes %d and %d must cut the same factor of dimension %d, or separate "
                           "ones, major first",
                           axes[at - 1], axes[at], dim);
    }
    return true;
}

static bool check_shape(const parser *p, const sp_extents *shape)
{
    const sp_layout *layout = &p->layout;
    if (p->dims != shape->rank)
        return sp_fail(p->error, SP_INVALID,
                       "it has %d dimension%s and the tensor has %d; write one R or S for each",
                       p->dims, p->dims == 1 ? "" : "s", shape->rank);
    for (int dim = 0; dim < shape->rank; dim++)
        if (!check_factors(layout, dim, shape->size[dim], p->error))
            return false;
    int64_t total = 0;
    for (int index = 0; index < layout->section_count; index++)
        total = sp_saturating_add(total, layout->section[index]);
    if (layout->section_count && (total != shape->size[layout->section_dim] || total == INT64_MAX))
        return sp_fail(p->error, SP_INVALID,
                       "the sections add up to %" PRId64 ", but dimension %d has size %" PRId64,
                       total, layout->section_dim, shape->size[layout->section_dim]);
    return true;
}

bool sp_layout_parse(const char *text, const sp_extents *shape, const sp_mesh *mesh,
                     sp_layout *layout, sp_error *error)
{
    parser p = {.at = text, .mesh = mesh, .error = error};
    if (!read_layout(&p) || !check_shape(&p, shape)) {
        int shown = 0; /* as much as is plain text, and short */
        while (shown < 80 && isprint((unsigned char)text[shown]))
            shown++;
        return sp_fail_in(error, "layout '%.*s%s'", shown, text, text[shown] ? "..." : "");
    }
    sp_layout_normalize(&p.layout, shape, mesh);
    *layout = p.layout;
    return true;
}
