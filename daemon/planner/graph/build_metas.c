#include "daemon/planner/graph/build_metas.h"

#include <string.h>

bool sp_build_read_size(sp_graph_builder *builder, sp_source_size source, sp_size *size)
{
    *size = sp_constant(source.value);
    return !source.expression || sp_size_parse(builder->symbols, source.expression,
                                               SP_CALLERS_NAMES, size, builder->error);
}

bool sp_build_read_meta(sp_graph_builder *builder, const sp_source_meta *source, sp_meta *meta)
{
    *meta = (sp_meta){{source->rank}, source->dtype, source->requires_grad};
    for (int i = 0; i < source->rank; i++)
        if (!sp_build_read_size(builder, source->dim[i], &meta->shape.dim[i]))
            return false;
    return true;
}

const sp_meta *sp_build_intern_meta(sp_graph_builder *builder, const sp_meta *meta)
{
    sp_size key[1 + SP_MAX_RANK] = {{2 * (int64_t)meta->dtype + meta->requires_grad}};
    memcpy(key + 1, meta->shape.dim, (size_t)meta->shape.rank * sizeof *key);
    void **entry =
        sp_intern_value(&builder->metas, key, (size_t)(1 + meta->shape.rank) * sizeof *key);
    if (!*entry && sp_meta_check(builder->arena, builder->symbols, meta, builder->error))
        *entry = sp_copy(builder->arena, meta, 1, sizeof *meta);
    return *entry;
}

bool sp_build_expect_unknown(sp_graph_builder *builder, const sp_source_size *recorded)
{
    const char *name;
    int64_t factor, offset;
    if (!recorded || !recorded->expression ||
        !sp_size_parse_linear(builder->symbols, recorded->expression, &name, &factor, &offset) ||
        factor != 1 || offset)
        return false;
    const sp_symbol *symbol = sp_symbol_find(builder->symbols, name);
    if (symbol && (symbol->used || symbol->has_hint))
        return false;
    sp_symbols_expect_unknown(builder->symbols, name);
    return true;
}
