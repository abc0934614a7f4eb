#include "daemon/planner/graph/build_names.h"

#include <string.h>

bool sp_build_define(sp_graph_builder *builder, sp_scope *scope, const char *name,
                     sp_object *object)
{
    void **entry = sp_intern_value(scope, name, strlen(name));
    if (*entry)
        return sp_fail(builder->error, SP_INVALID, "the name '%s' is defined twice", name);
    *entry = object;
    return true;
}

sp_object *sp_build_lookup(sp_graph_builder *builder, const sp_scope *scope, const char *name)
{
    const int number = sp_intern_find(scope, name, strlen(name));
    if (number < 0) {
        sp_error_set(builder->error, SP_INVALID, "no input or earlier node defines '%s'", name);
        return NULL;
    }
    sp_object *object = scope->keys.items[number].value;
    while (object->became)
        object = object->became;
    return scope->keys.items[number].value = object;
}

sp_object *sp_build_lookup_tensor(sp_graph_builder *builder, const sp_scope *scope,
                                  const char *name)
{
    sp_object *object = sp_build_lookup(builder, scope, name);
    if (!object || !object->number)
        return object;
    sp_error_set(builder->error, SP_INVALID, "'%s' is a number, not a tensor", name);
    return NULL;
}

void sp_build_name_value(sp_graph_builder *builder, int value, const char *name)
{
    sp_draft_value *draft = &builder->values.items[value];
    draft->value.name = name;
    draft->value.made_up = false;
    draft->loose = builder->mode.depth > 0;
    builder->origins.items[draft->value.producer].added = false;
}

void sp_build_add_name(sp_graph_builder *builder, int value, const char *name, const char *target)
{
    sp_draft_value *draft = &builder->values.items[value];
    sp_draft_name other = {{name, target, value}, builder->mode.depth > 0};
    if (draft->loose && !other.loose) {
        other = (sp_draft_name){{draft->value.name, NULL, value}, true};
        const bool made_up = draft->value.made_up;
        sp_build_name_value(builder, value, name);
        if (made_up)
            return;
    }
    *SP_PUSH(builder->arena, &builder->other_names) = other;
}
