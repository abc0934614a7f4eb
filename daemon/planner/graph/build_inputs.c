#include "daemon/planner/graph/build_inputs.h"

#include "base/advice.h"
#include "base/checked.h"
#include "base/suggest.h"
#include "daemon/planner/graph/build_metas.h"
#include "daemon/planner/graph/build_numbers.h"
#include "daemon/planner/graph/build_writes.h"

#include <string.h>

static bool no_such_symbol(sp_graph_builder *builder, const char *name)
{
    sp_text known = {builder->arena};
    for (int i = 0; i < sp_declared_symbol_count(builder->symbols); i++) {
        const sp_symbol *symbol = sp_declared_symbol_at(builder->symbols, i);
        if (symbol->used)
            sp_text_printf(&known, "%s%s", known.length ? ", " : "", symbol->name);
    }
    return sp_fail(builder->error, SP_INVALID, "cannot bind '%s': the graph %s%s", name,
                   known.length ? "has only the symbols "
                                : "has no symbols. " SP_HOW_TO_EXPORT_ANY_BATCH,
                   known.length ? sp_text_string(&known) : "");
}

/* Last, since a symbol that the data decides appears only with its node. */
bool sp_build_check_bindings(sp_graph_builder *builder)
{
    for (int i = 0; i < builder->options.binding_count; i++) {
        const sp_binding *binding = &builder->options.bindings[i];
        const sp_symbol *symbol = sp_symbol_find(builder->symbols, binding->symbol);
        if (!symbol->used && !symbol->has_hint)
            return no_such_symbol(builder, binding->symbol);
        if (!sp_symbol_admits(builder->symbols, symbol, binding->value, builder->error))
            return false;
    }
    return true;
}

static int find_dynamic_input(sp_graph_builder *builder, const sp_dynamic_dim *dynamic)
{
    const sp_source_body *main = builder->source->bodies;
    sp_suggestion suggestion = {dynamic->input};
    for (int i = 0; i < main->input_count; i++) {
        if (!main->inputs[i].meta || main->inputs[i].kind != SP_VALUE_INPUT)
            continue;
        if (strcmp(main->inputs[i].name, dynamic->input) == 0)
            return i;
        sp_suggestion_offer(&suggestion, main->inputs[i].name);
    }
    sp_error_set(builder->error, SP_INVALID, "the graph has no tensor input of that name%s",
                 sp_suggestion_text(builder->arena, &suggestion));
    return -1;
}

/* Replaces the input's meta with one that has a new symbol. */
static bool make_dynamic(sp_graph_builder *builder, const sp_dynamic_dim *dynamic,
                         const sp_source_meta **metas, int *next_number)
{
    const int input = find_dynamic_input(builder, dynamic);
    if (input < 0)
        return false;
    sp_source_meta *meta = sp_copy(builder->arena, metas[input], 1, sizeof *meta);
    if (dynamic->dim < -meta->rank || dynamic->dim >= meta->rank)
        return sp_fail(builder->error, SP_INVALID, "it has %d dimensions", meta->rank);
    sp_source_size *dims = sp_copy(builder->arena, meta->dim, (size_t)meta->rank, sizeof *dims);
    sp_source_size *size = &dims[dynamic->dim < 0 ? dynamic->dim + meta->rank : dynamic->dim];
    if (size->expression)
        return true;
    do
        size->expression = sp_format(builder->arena, "s%d", (*next_number)++);
    while (sp_symbol_find(builder->symbols, size->expression));

    /* As in PyTorch, 0 and 1 are left out unless asked for: ops treat them apart. */
    sp_symbol *symbol = sp_symbol_declare(builder->symbols, size->expression);
    symbol->has_hint = true;
    symbol->hint = size->value;
    symbol->range.low = sp_min(2, size->value);
    for (int i = 0; i < builder->options.binding_count; i++)
        if (strcmp(builder->options.bindings[i].symbol, symbol->name) == 0)
            symbol->range.low = sp_min(2, sp_max(builder->options.bindings[i].value, 0));
    meta->dim = dims;
    metas[input] = meta;
    return true;
}

static bool declare_symbols(sp_graph_builder *builder, const sp_source_meta **metas)
{
    const sp_graph_options *options = &builder->options;
    if (options->dynamic_count > SP_MAX_SYMBOL_OPTIONS ||
        options->binding_count > SP_MAX_SYMBOL_OPTIONS)
        return sp_fail(builder->error, SP_TOO_LARGE,
                       "at most %d symbols can be bound or made dynamic", SP_MAX_SYMBOL_OPTIONS);
    for (const sp_source_symbol *entry = builder->source->symbols,
                                *end = entry + builder->source->symbol_count;
         entry < end; entry++)
        sp_symbols_constrain(builder->symbols, entry->name, (sp_range){entry->low, entry->high},
                             entry->has_hint ? &entry->hint : NULL);
    for (int i = 0, number = 0; i < options->dynamic_count; i++)
        if (!make_dynamic(builder, &options->dynamic[i], metas, &number))
            return sp_fail_in(builder->error, "cannot make dimension %d of '%s' dynamic",
                              options->dynamic[i].dim, options->dynamic[i].input);
    for (int i = 0; i < options->binding_count; i++) {
        sp_symbol *symbol = sp_symbol_declare(builder->symbols, options->bindings[i].symbol);
        symbol->hint = options->bindings[i].value;
        symbol->bound = true;
        symbol->fixed = options->meta_only;
    }
    for (int i = 0; i < sp_declared_symbol_count(builder->symbols); i++)
        builder->has_unknowns |= !sp_declared_symbol_at(builder->symbols, i)->has_hint;
    return sp_symbols_check(builder->symbols, builder->error);
}

static bool declare_tensor(sp_graph_builder *builder, const sp_source_input *input,
                           const sp_source_meta *source_meta)
{
    sp_meta meta;
    if (!sp_build_read_meta(builder, source_meta, &meta))
        return false;
    meta.requires_grad &= !builder->options.inference;
    sp_value value = {input->name, NULL, input->kind, sp_build_intern_meta(builder, &meta),
                      meta.dtype,  -1};
    if (!value.meta)
        return false;
    if (input->kind != SP_VALUE_INPUT)
        value.target = *input->target ? input->target : input->name;
    if (input->kind == SP_VALUE_PARAMETER && builder->options.parameter_dtype &&
        sp_dtype_class_of(meta.dtype) == SP_FLOATING)
        value.stored_dtype = builder->options.parameter_dtype;
    sp_object *tensor = sp_build_new_tensor(builder, builder->values.count, input->meta);
    *SP_PUSH(builder->arena, &builder->values) = (sp_draft_value){value};
    *SP_PUSH(builder->arena, &builder->placeholders) = tensor;
    return sp_build_define(builder, &builder->main_scope, input->name, tensor);
}

static bool declare_input(sp_graph_builder *builder, const sp_source_input *input,
                          const sp_source_meta *meta)
{
    if (meta)
        return declare_tensor(builder, input, meta);
    if (input->kind != SP_VALUE_INPUT)
        return sp_fail(builder->error, SP_INVALID, "it has no meta");
    sp_number number = {SP_NUMBER_INT};
    return !input->scalar || !*input->name ||
           (sp_build_read_size(builder, *input->scalar, &number.size) &&
            sp_build_define_number(builder, &builder->main_scope, input->name, number));
}

static bool declare_tied(sp_graph_builder *builder, const sp_source_input *input)
{
    sp_object *tensor = sp_build_lookup_tensor(builder, &builder->main_scope, input->tied_to);
    sp_meta meta;
    if (!tensor || (input->meta && !sp_build_read_meta(builder, input->meta, &meta)))
        return false;
    if (input->meta && !sp_meta_same_type(&meta, sp_build_meta_of(builder, tensor->value)))
        return sp_fail(builder->error, SP_INVALID,
                       "it is tied to '%s', which has another shape or dtype", input->tied_to);
    sp_build_add_name(builder, tensor->value, input->name, *input->target ? input->target : NULL);
    return sp_build_define(builder, &builder->main_scope, input->name, tensor);
}

bool sp_build_declare_inputs(sp_graph_builder *builder)
{
    const sp_source_input *inputs = builder->source->bodies[0].inputs;
    const int count = builder->source->bodies[0].input_count;
    const sp_source_meta **metas = SP_NEW(builder->arena, const sp_source_meta *, count);
    for (int i = 0; i < count; i++)
        metas[i] = inputs[i].meta;
    if (!declare_symbols(builder, metas))
        return false;
    for (int i = 0; i < count; i++)
        if (!*inputs[i].tied_to && !declare_input(builder, &inputs[i], metas[i]))
            return sp_fail_in(builder->error, "input '%s'", inputs[i].name);
    for (int i = 0; i < count; i++) {
        if (*inputs[i].tied_to && !declare_tied(builder, &inputs[i]))
            return sp_fail_in(builder->error, "input '%s'", inputs[i].name);
        if (inputs[i].kind == SP_VALUE_INPUT)
            *SP_PUSH(builder->arena, &builder->inputs) =
                inputs[i].meta
                    ? sp_build_lookup(builder, &builder->main_scope, inputs[i].name)->value
                    : -1;
    }
    return true;
}
