#include "client/cli/router/steps.h"

#include <ctype.h>

const char *sp_step_name(sp_arena *arena, const Shardplan__V1__Step *step)
{
    const ProtobufCEnumValue *kind = protobuf_c_enum_descriptor_get_value(
        &shardplan__v1__step__kind__descriptor, (int)step->kind);
    char *name = sp_strdup(arena, kind ? kind->name : "unknown");
    for (char *at = name; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    return name;
}

void sp_json_steps(sp_arena *arena, sp_json *json, const char *key,
                   Shardplan__V1__Step *const *steps, size_t count)
{
    sp_json_begin_array(json, key);
    for (size_t index = 0; index < count; index++) {
        const Shardplan__V1__Step *step = steps[index];
        sp_json_begin_object(json, NULL);
        sp_json_string(json, "kind", sp_step_name(arena, step));
        sp_json_begin_array(json, "axes");
        for (size_t at = 0; at < step->n_axes; at++)
            sp_json_int(json, NULL, step->axes[at]);
        sp_json_end_array(json);
        sp_json_string(json, "to", step->to);
        sp_json_int(json, "bytes", step->bytes);
        sp_json_double(json, "seconds", step->seconds);
        sp_json_end_object(json);
    }
    sp_json_end_array(json);
}
