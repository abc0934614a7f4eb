/* Writes sizes and guards in Python's syntax. */
#include "base/text.h"
#include "daemon/planner/graph/expr.h"

#include <inttypes.h>

typedef struct writer {
    sp_text text;
    const sp_symbols *symbols;
    sp_spelling spelling;
} writer;

static void write_size(writer *out, sp_size size);

static void write_operand(writer *out, sp_size size)
{
    const sp_atom *atom = sp_size_atom(size);
    const bool bare = atom ? atom->kind != SP_ATOM_FLOORDIV && atom->kind != SP_ATOM_MOD
                           : !size.expr && size.value >= 0;
    sp_text_puts(&out->text, bare ? "" : "(");
    write_size(out, size);
    sp_text_puts(&out->text, bare ? "" : ")");
}

static void write_atom(writer *out, const sp_atom *atom, bool in_product)
{
    if (atom->kind == SP_ATOM_SYMBOL && out->spelling == SP_CANONICAL_NAMES) {
        sp_text_printf(&out->text, "s%d", atom->symbol);
    } else if (atom->kind == SP_ATOM_SYMBOL) {
        sp_text_puts(&out->text, out->symbols->used.items[atom->symbol]->name);
    } else if (atom->kind == SP_ATOM_MIN || atom->kind == SP_ATOM_MAX) {
        sp_text_puts(&out->text, atom->kind == SP_ATOM_MIN ? "min(" : "max(");
        write_size(out, atom->left);
        sp_text_puts(&out->text, ", ");
        write_size(out, atom->right);
        sp_text_puts(&out->text, ")");
    } else {
        sp_text_puts(&out->text, in_product ? "(" : "");
        write_operand(out, atom->left);
        sp_text_puts(&out->text, atom->kind == SP_ATOM_MOD ? " % " : "//");
        write_operand(out, atom->right);
        sp_text_puts(&out->text, in_product ? ")" : "");
    }
}

static void write_term(writer *out, const sp_term *term, bool first)
{
    const bool negative = term->coefficient < 0;
    const uint64_t magnitude =
        negative ? -(uint64_t)term->coefficient : (uint64_t)term->coefficient;
    const bool show_coefficient = magnitude != 1 || !term->degree;
    sp_text_puts(&out->text, first ? (negative ? "-" : "") : (negative ? " - " : " + "));
    if (show_coefficient)
        sp_text_printf(&out->text, "%" PRIu64, magnitude);
    for (int i = 0; i < term->degree; i++) {
        sp_text_puts(&out->text, i || show_coefficient ? "*" : "");
        write_atom(out, term->atom[i], show_coefficient || term->degree > 1 || (first && negative));
    }
}

static void write_size(writer *out, sp_size size)
{
    if (!size.expr)
        sp_text_printf(&out->text, "%" PRId64, size.value);
    for (int i = 0; size.expr && i < size.expr->term_count; i++)
        write_term(out, &size.expr->terms[i], i == 0);
}

const char *sp_size_spell(sp_symbols *symbols, sp_size size, sp_spelling spelling)
{
    writer out = {{symbols->arena}, symbols, spelling};
    write_size(&out, size);
    return sp_text_string(&out.text);
}

const char *sp_size_text(sp_symbols *symbols, sp_size size)
{
    return sp_size_spell(symbols, size, SP_CALLERS_NAMES);
}

const char *sp_guard_spell(sp_symbols *symbols, int index, sp_spelling spelling)
{
    static const char *const forward[] = {" == ", " != ", " < ", " <= "};
    static const char *const backward[] = {" == ", " != ", " > ", " >= "};
    const sp_size_guard *guard = symbols->guards.keys.items[index].bytes;
    const bool turned = !guard->left.expr;
    writer out = {{symbols->arena}, symbols, spelling};
    write_size(&out, turned ? guard->right : guard->left);
    sp_text_puts(&out.text, (turned ? backward : forward)[guard->relation]);
    write_size(&out, turned ? guard->left : guard->right);
    return sp_text_string(&out.text);
}

const char *sp_guard_text(sp_symbols *symbols, int index)
{
    return sp_guard_spell(symbols, index, SP_CALLERS_NAMES);
}
