#include "daemon/planner/program/emit.h"

int sp_emit_tensor(sp_emitter *e, sp_local_tensor tensor)
{
    *SP_PUSH(e->arena, &e->tensors) = tensor;
    return e->tensors.count - 1;
}

int sp_emit_like(sp_emitter *e, int tensor, sp_memory_kind kind)
{
    sp_local_tensor made = e->tensors.items[tensor];
    made.result = false;
    made.kind = kind;
    return sp_emit_tensor(e, made);
}

int sp_emit_buffer(sp_emitter *e, int64_t bytes, sp_memory_kind kind)
{
    return sp_emit_tensor(
        e, (sp_local_tensor){
               .origin = -1, .dtype = SP_UINT8, .rank = 1, .kind = kind, .size = {bytes}});
}

sp_instruction *sp_emit(sp_emitter *e, const int *operands, int operand_count, const int *outputs,
                        int output_count)
{
    sp_instruction *step = SP_PUSH(e->arena, &e->steps);
    step->operand_count = operand_count;
    step->output_count = output_count;
    step->operands = sp_copy(e->arena, operands, (size_t)operand_count, sizeof(int));
    step->outputs = sp_copy(e->arena, outputs, (size_t)output_count, sizeof(int));
    step->action = e->action;
    step->pass = e->pass;
    return step;
}

double sp_cast_seconds(const sp_emitter *e, int tensor, sp_dtype dtype)
{
    const sp_local_tensor *source = &e->tensors.items[tensor];
    const double bytes =
        (double)sp_tensor_bytes(source) + (double)sp_local_elements(source) * sp_dtype_bytes(dtype);
    return sp_memory_seconds(e->network->cluster, bytes);
}

int sp_emit_cast(sp_emitter *e, int tensor, sp_dtype dtype)
{
    if (e->tensors.items[tensor].dtype == dtype)
        return tensor;
    const int cast = sp_emit_like(e, tensor, SP_TEMPORARIES);
    e->tensors.items[cast].dtype = dtype;
    sp_emit(e, &tensor, 1, &cast, 1)->seconds = sp_cast_seconds(e, tensor, dtype);
    return cast;
}

sp_collective *sp_emit_collective(sp_emitter *e, const sp_step *step)
{
    const sp_collective collective = {
        step->kind, step->axes, step->bytes, step->seconds, e->collective_count++, e->action};
    return sp_copy(e->arena, &collective, 1, sizeof collective);
}

void sp_emit_exchange(sp_emitter *e, const sp_step *exchange)
{
    const sp_collective *collective = sp_emit_collective(e, exchange);
    sp_emit(e, NULL, 0, NULL, 0)->starts = collective;
    sp_emit(e, NULL, 0, NULL, 0)->awaits = collective;
}
