/* The parser of equations. */
#include "daemon/planner/ops/equation.h"

#include <ctype.h>
#include <string.h>

enum { MAX_DIGITS = 18 };

typedef struct parser {
    sp_arena *arena;
    const char *text, *at;
    bool words;
    sp_equation *equation;
    sp_error *error;
} parser;

static bool eat(parser *p, const char *token)
{
    p->at += strspn(p->at, " \t\r\n");
    if (strncmp(p->at, token, strlen(token)) != 0)
        return false;
    p->at += strlen(token);
    return true;
}

static bool fail(parser *p, const char *problem)
{
    return sp_fail(p->error, SP_INVALID, "%s at character %d of the equation", problem,
                   (int)(p->at - p->text) + 1);
}

static bool read_label(parser *p, sp_dim_factors *dim)
{
    sp_equation *equation = p->equation;
    const bool marked = p->words && eat(p, "!");
    const size_t digits = p->words ? strspn(p->at, "0123456789") : 0;
    const bool whole = marked || digits;
    if (!digits && !isalpha((unsigned char)*p->at))
        return fail(p, "a letter is expected");
    size_t length = digits ? digits : 1;
    while (p->words && !digits && (isalnum((unsigned char)p->at[length]) || p->at[length] == '_'))
        length++;
    if (digits > MAX_DIGITS)
        return fail(p, "a size is too large");
    const char *name = sp_strndup(p->arena, p->at, length);
    int label = digits ? equation->label_count : 0; /* equal numbers have nothing in common */
    while (label < equation->label_count && strcmp(equation->labels[label], name) != 0)
        label++;
    if (label == SP_MAX_LABELS || dim->count == SP_MAX_RANK)
        return fail(p, "there are too many names");
    if (label == equation->label_count)
        equation->labels[equation->label_count++] = name;
    equation->whole |= (uint64_t)whole << label;
    dim->factor[dim->count++] = (uint8_t)label;
    p->at += length;
    return true;
}

static bool read_dim(parser *p, sp_subscripts *term)
{
    if (term->count == SP_COUNT_OF(term->dim))
        return fail(p, "a tensor has too many dimensions");
    sp_dim_factors *dim = &term->dim[term->count++];
    if (eat(p, "...")) {
        if (term->has_ellipsis)
            return fail(p, "a tensor has a second ellipsis");
        term->has_ellipsis = true;
        *dim = (sp_dim_factors){1, {SP_ELLIPSIS}};
        return true;
    }
    if (!p->words || !eat(p, "("))
        return read_label(p, dim);
    while (!eat(p, ")"))
        if (!read_label(p, dim))
            return false;
    return true;
}

bool sp_equation_parse(sp_arena *arena, const char *text, bool words, sp_equation *equation,
                       sp_error *error)
{
    *equation = (sp_equation){0};
    parser p = {arena, text, text, words, equation, error};
    sp_subscripts *term = SP_PUSH(arena, &equation->operands);
    for (;;) {
        const bool in_outputs = equation->outputs.count > 0;
        if (eat(&p, ","))
            term = in_outputs ? SP_PUSH(arena, &equation->outputs)
                              : SP_PUSH(arena, &equation->operands);
        else if (!in_outputs && eat(&p, "->"))
            term = SP_PUSH(arena, &equation->outputs);
        else if (words && !in_outputs && term->count == 0 && eat(&p, "+"))
            term->is_added = true;
        else if (!*p.at)
            return true;
        else if (!read_dim(&p, term))
            return false;
    }
}

uint64_t sp_term_labels(const sp_subscripts *term)
{
    uint64_t labels = 0;
    for (int d = 0; d < term->count; d++)
        for (int i = 0; i < term->dim[d].count; i++)
            labels |= (uint64_t)1 << term->dim[d].factor[i];
    return labels;
}

int sp_term_ellipsis_rank(sp_builder *b, const sp_subscripts *term, const sp_tensor *t)
{
    const int named = term->count - term->has_ellipsis;
    sp_require(b, term->has_ellipsis ? t->rank >= named : t->rank == named,
               "the equation names %d dimensions of %s, which is %s", named, t->name,
               sp_tensor_shape_text(b, t));
    return t->rank - named;
}
