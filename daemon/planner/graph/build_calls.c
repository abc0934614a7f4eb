#include "daemon/planner/graph/build_calls.h"

#include "base/suggest.h"
#include "daemon/planner/graph/build_metas.h"
#include "daemon/planner/graph/build_names.h"
#include "daemon/planner/graph/build_numbers.h"

#include <inttypes.h>
#include <string.h>

/* What calls that are written alike share. */
typedef struct inference {
    sp_node node;     /* but for its names and values */
    const int *given; /* by operand: its place among the call's operands as they were given */
    const sp_meta *const *operands, **outputs;
    const sp_argument *number;
} inference;

static sp_op_role role_of(const char *name, const sp_op *op)
{
    if (strcmp(name, "higher_order.wrap_with_set_grad_enabled") == 0)
        return SP_ROLE_GRAD_WRAPPER;
    if (strcmp(name, "higher_order.wrap_with_autocast") == 0)
        return SP_ROLE_AUTOCAST_WRAPPER;
    if (strncmp(name, "higher_order.", strlen("higher_order.")) == 0)
        return SP_ROLE_HIGHER_ORDER;
    if (sp_op_is_assertion(name))
        return SP_ROLE_ASSERTION;
    if (sp_op_is_arithmetic(name))
        return SP_ROLE_ARITHMETIC;
    return (op && sp_op_functional_twin(op)) || sp_op_is_in_place(name) ? SP_ROLE_IN_PLACE
                                                                        : SP_ROLE_CALL;
}

const sp_op_entry *sp_build_op(sp_graph_builder *builder, const char *name)
{
    const int number = sp_intern(&builder->ops, name, strlen(name), NULL);
    sp_interned *interned = &builder->ops.keys.items[number];
    if (!interned->value) {
        const sp_op *op = strcmp(name, SP_OPAQUE_OP) == 0 ? sp_op_opaque() : sp_op_find(name);
        op = op ? op : sp_op_of_runtime(name);
        const sp_op_entry entry = {interned->bytes, NULL, op, role_of(name, op)};
        interned->value = sp_copy(builder->arena, &entry, 1, sizeof entry);
    }
    return interned->value;
}

static void key_add_text(sp_text *key, const char *text)
{
    sp_text_append(key, text ? text : "", text ? strlen(text) + 1 : 1);
}

static void key_add_arguments(sp_text *key, const sp_argument *arguments, int count, bool named)
{
    sp_text_append(key, &count, sizeof count);
    for (const sp_argument *argument = arguments; argument < arguments + count; argument++) {
        struct {
            int64_t kind;
            sp_size payload;
        } head = {argument->kind};
        if (argument->kind == SP_ARG_INT)
            head.payload = argument->integer;
        else if (argument->kind == SP_ARG_FLOAT)
            memcpy(&head.payload.value, &argument->real, sizeof argument->real);
        else if (argument->kind == SP_ARG_BOOL)
            head.payload.value = argument->flag;
        else if (argument->kind == SP_ARG_DTYPE)
            head.payload.value = argument->dtype;
        else if (argument->kind == SP_ARG_TENSOR)
            head.payload.value = argument->operand;
        sp_text_append(key, &head, sizeof head);
        if (named)
            key_add_text(key, argument->name);
        if (argument->kind == SP_ARG_LIST)
            key_add_arguments(key, argument->list.items, argument->list.count, false);
        else if (sp_argument_has_text(argument))
            key_add_text(key, argument->text);
    }
}

static void start_key(sp_graph_builder *builder, const sp_op_entry *op,
                      const sp_argument *arguments, int count)
{
    const uintptr_t head = (uintptr_t)op | builder->mode.grad_enabled;
    builder->key.length = 0;
    sp_text_append(&builder->key, &head, sizeof head);
    key_add_arguments(&builder->key, arguments, count, true);
}

static bool bind(sp_graph_builder *builder, const sp_draft_call *draft, const sp_op *op,
                 inference *made, sp_call *call)
{
    const sp_meta **metas = SP_NEW(builder->scratch, const sp_meta *, draft->operand_count);
    for (int i = 0; i < draft->operand_count; i++)
        metas[i] = sp_build_meta_of(builder, draft->operands[i]);
    *call = (sp_call){op, draft->argument_count, draft->operand_count, draft->arguments, metas};
    call->grad_enabled = builder->mode.grad_enabled;
    call->device = builder->options.device;
    if (!sp_call_bind(builder->arena, call, &made->given, builder->error))
        return false;
    made->operands = call->operands;
    made->node = (sp_node){.op_name = draft->op->name,
                           .op = op,
                           .user_rule = draft->op->user_rule,
                           .argument_count = call->argument_count,
                           .operand_count = call->operand_count,
                           .arguments = call->arguments,
                           .grad_enabled = call->grad_enabled};
    return true;
}

/* Calls that bind to the same arguments get one signature, and the first one's rule. */
static bool settle(sp_graph_builder *builder, const sp_draft_call *draft,
                   const sp_inferred *inferred, inference *made)
{
    sp_node *node = &made->node;
    node->output_count = inferred->output_count;
    node->rule = inferred->rule;
    made->number = inferred->scalar;
    made->outputs = SP_NEW(builder->arena, const sp_meta *, node->output_count);
    for (int i = 0; i < node->output_count; i++)
        if (!(made->outputs[i] = sp_build_intern_meta(builder, &inferred->outputs[i])))
            return false;

    start_key(builder, draft->op, node->arguments, node->argument_count);
    sp_text_append(&builder->key, made->operands, (size_t)node->operand_count * sizeof(void *));
    sp_text_append(&builder->key, made->outputs, (size_t)node->output_count * sizeof(void *));
    node->signature =
        sp_intern(&builder->signatures, builder->key.bytes, builder->key.length, NULL);
    void **first = &builder->signatures.keys.items[node->signature].value;
    if (*first)
        *node = ((const inference *)*first)->node;
    else
        *first = made;
    return true;
}

static bool expect_unknown(sp_graph_builder *builder, const sp_source_node *source)
{
    for (int i = 0; builder->has_unknowns && source && i < source->result_count; i++) {
        const sp_source_meta *meta = source->results[i].meta;
        for (int j = 0; meta && j < meta->rank; j++)
            if (sp_build_expect_unknown(builder, &meta->dim[j]))
                return true;
    }
    return false;
}

/* A user's op or an opaque part: it learns its results' dtypes, and sizes that no operand has, from
 * the export, and so runs in the dtypes that it was exported with. */
static bool relies_on_record(const sp_draft_call *draft)
{
    return draft->source && (draft->op->user_rule || draft->op->op == sp_op_opaque());
}

static bool offer_recorded(sp_graph_builder *builder, const sp_draft_call *draft, sp_call *call)
{
    const sp_source_node *source = draft->source;
    if (!relies_on_record(draft))
        return true;
    sp_meta *metas = SP_NEW(builder->scratch, sp_meta, source->result_count);
    call->recorded = metas;
    for (int i = 0; i < source->result_count; i++)
        if (source->results[i].meta &&
            !sp_build_read_meta(builder, source->results[i].meta, &metas[call->recorded_count++]))
            return false;
    return true;
}

static bool takes_unknown_size(const sp_graph_builder *builder, const sp_argument *arguments,
                               int count)
{
    for (const sp_argument *argument = arguments; argument < arguments + count; argument++)
        if (argument->kind == SP_ARG_LIST
                ? takes_unknown_size(builder, argument->list.items, argument->list.count)
                : argument->kind == SP_ARG_INT &&
                      sp_size_depends_on_data(builder->symbols, argument->integer))
            return true;
    return false;
}

static bool reads_unknown_shape(const sp_graph_builder *builder, const sp_draft_call *draft)
{
    for (int i = 0; i < draft->operand_count; i++) {
        const sp_shape *shape = &sp_build_meta_of(builder, draft->operands[i])->shape;
        if (sp_dims_from_data(builder->symbols, shape))
            return true;
    }
    return false;
}

static bool can_rely_on_recorded_unknowns(const sp_graph_builder *builder,
                                          const sp_draft_call *draft)
{
    return (takes_unknown_size(builder, draft->arguments, draft->argument_count) ||
            reads_unknown_shape(builder, draft)) &&
           draft->source->result_count && draft->source->results[0].meta;
}

/* A plan cannot check such a guard before it runs, so it must do without the rule. */
static bool guards_unknown_size(const sp_graph_builder *builder, const sp_draft_call *draft,
                                int earlier_guards)
{
    return !builder->options.meta_only && sp_guard_count(builder->symbols) > earlier_guards &&
           can_rely_on_recorded_unknowns(builder, draft);
}

static const inference *infer_by_rule(sp_graph_builder *builder, const sp_draft_call *draft)
{
    start_key(builder, draft->op, draft->arguments, draft->argument_count);
    for (int i = 0; i < draft->operand_count; i++)
        sp_text_append(&builder->key, &builder->values.items[draft->operands[i]].value.meta,
                       sizeof(void *));
    for (int i = 0; relies_on_record(draft) && i < draft->source->result_count; i++)
        sp_text_append(&builder->key, &draft->source->results[i].meta, sizeof(void *));
    const int number = sp_intern(&builder->calls, builder->key.bytes, builder->key.length, NULL);
    if (builder->calls.keys.items[number].value)
        return builder->calls.keys.items[number].value;

    inference *made = SP_NEW(builder->arena, inference, 1);
    const int symbol_count = sp_symbol_count(builder->symbols);
    const int guard_count = sp_guard_count(builder->symbols);
    const bool names_unknown = expect_unknown(builder, draft->source);
    sp_call call;
    sp_inferred inferred = {0};
    const bool done =
        bind(builder, draft, draft->op->op, made, &call) && offer_recorded(builder, draft, &call) &&
        sp_op_infer(builder->arena, builder->symbols, &call, &inferred, builder->error) &&
        settle(builder, draft, &inferred, made);
    sp_symbols_expect_unknown(builder->symbols, NULL);
    /* Two calls of nonzero have two sizes, however alike they are. */
    if (done && !names_unknown && sp_symbol_count(builder->symbols) == symbol_count &&
        !(draft->source && guards_unknown_size(builder, draft, guard_count)))
        builder->calls.keys.items[number].value = made;
    return done ? made : NULL;
}

static bool no_rule(sp_graph_builder *builder, const char *op, const char *problem)
{
    sp_suggestion suggestion = {op};
    sp_text overloads = {builder->arena};
    const size_t length = strlen(op);
    for (int i = 0; strncmp(op, "aten.", strlen("aten.")) == 0 && i < sp_op_count(); i++) {
        const char *known = sp_op_name(sp_op_at(i));
        if (strncmp(known, op, length) == 0 && known[length] == '.')
            sp_text_printf(&overloads, "%s%s", overloads.length ? ", " : "", known);
        sp_suggestion_offer(&suggestion, known);
    }
    if (overloads.length)
        return sp_fail(builder->error, SP_INVALID, "name one overload of %s: %s", op,
                       sp_text_string(&overloads));
    return sp_fail(builder->error, SP_UNSUPPORTED, "the op %s has no rule, and %s%s", op, problem,
                   sp_suggestion_text(builder->arena, &suggestion));
}

static bool restore_dtype(sp_graph_builder *builder, const sp_draft_call *draft, int operand)
{
    const sp_source_meta *recorded = draft->objects[operand]->recorded;
    if (recorded && builder->options.compute_dtype)
        draft->operands[operand] =
            sp_build_cast(builder, draft->operands[operand], recorded->dtype);
    return draft->operands[operand] >= 0;
}

/* Recorded meta holds only for the operands that it was recorded with. */
static bool restore_operand(sp_graph_builder *builder, const sp_draft_call *draft, int operand)
{
    const sp_source_meta *recorded = draft->objects[operand]->recorded;
    const sp_shape *shape = &sp_build_meta_of(builder, draft->operands[operand])->shape;
    if (!recorded)
        return true;
    for (int i = 0; i < recorded->rank && i < shape->rank; i++)
        if (!recorded->dim[i].expression &&
            !sp_size_depends_on_data(builder->symbols, shape->dim[i]) &&
            !sp_size_eq(builder->symbols, shape->dim[i], sp_constant(recorded->dim[i].value)))
            return sp_fail(builder->error, SP_INVALID,
                           "the op %s has no rule, and its recorded meta is for size %" PRId64
                           " in dimension %d of operand %d, not %" PRId64,
                           draft->op->name, recorded->dim[i].value, i, operand,
                           shape->dim[i].value);
    return restore_dtype(builder, draft, operand);
}

static bool read_recorded(sp_graph_builder *builder, const sp_draft_call *draft,
                          sp_inferred *inferred)
{
    const sp_source_node *source = draft->source;
    bool gradient_flows = false, gives_number = false;
    for (int i = 0; i < draft->operand_count; i++) {
        if (!restore_operand(builder, draft, i))
            return false;
        gradient_flows |= sp_build_meta_of(builder, draft->operands[i])->requires_grad;
    }
    inferred->outputs = SP_NEW(builder->scratch, sp_meta, source->result_count);
    for (int i = 0; i < source->result_count; i++) {
        const sp_source_result *result = &source->results[i];
        gives_number |= result->is_scalar;
        if (!result->meta && *result->name && !result->is_scalar)
            return no_rule(builder, draft->op->name,
                           "the graph records no meta for its result; record it, or send a rule");
        if (!result->meta)
            continue;
        sp_meta *meta = &inferred->outputs[inferred->output_count++];
        if (!sp_build_read_meta(builder, result->meta, meta))
            return false;
        meta->requires_grad = gradient_flows && builder->mode.grad_enabled &&
                              sp_dtype_class_of(meta->dtype) >= SP_FLOATING;
    }
    return inferred->output_count || (gives_number && draft->op->role == SP_ROLE_CALL) ||
           no_rule(builder, draft->op->name,
                   "it gives no tensor, so what it writes is unknown; make it return its results");
}

static const inference *infer_by_record(sp_graph_builder *builder, const sp_draft_call *draft)
{
    inference *made = SP_NEW(builder->arena, inference, 1);
    sp_inferred inferred = {0};
    sp_call call;
    if (!draft->source) {
        no_rule(builder, draft->op->name, "is needed to make a write or a cast explicit");
        return NULL;
    }
    if (!read_recorded(builder, draft, &inferred) || !bind(builder, draft, NULL, made, &call))
        return NULL;
    sp_rule *rule =
        sp_rule_fallback(builder->arena, &call, inferred.output_count, inferred.outputs);
    rule->backward_may_be_nonlinear = strncmp(draft->op->name, "aten.", strlen("aten.")) != 0;
    inferred.rule = rule;
    return settle(builder, draft, &inferred, made) ? made : NULL;
}

/* Whether the call was refused only for what we changed or guessed, and if so, infers it anew. */
static const inference *infer_again(sp_graph_builder *builder, const sp_draft_call *draft)
{
    bool recast = false;
    for (int i = 0; builder->options.compute_dtype && i < draft->operand_count; i++) {
        const sp_source_meta *recorded = draft->objects[i]->recorded;
        if (!recorded || recorded->dtype == sp_build_meta_of(builder, draft->operands[i])->dtype)
            continue;
        if ((draft->operands[i] = sp_build_cast(builder, draft->operands[i], recorded->dtype)) < 0)
            return NULL;
        recast = true;
    }
    if (recast)
        return infer_by_rule(builder, draft);
    /* The hints of unknown sizes need not fit each other, as the parts of a split must. */
    return can_rely_on_recorded_unknowns(builder, draft) ? infer_by_record(builder, draft) : NULL;
}

static const inference *infer(sp_graph_builder *builder, const sp_draft_call *draft)
{
    if (!draft->op->op || draft->op->role == SP_ROLE_IN_PLACE)
        return infer_by_record(builder, draft);
    for (int i = 0; relies_on_record(draft) && i < draft->operand_count; i++)
        if (!restore_dtype(builder, draft, i))
            return NULL;
    const int guard_count = sp_guard_count(builder->symbols);
    const inference *made = infer_by_rule(builder, draft);
    if (!draft->source || (made && !guards_unknown_size(builder, draft, guard_count)))
        return made;
    sp_guards_forget(builder->symbols, guard_count);
    return made ? infer_by_record(builder, draft) : infer_again(builder, draft);
}

const sp_node *sp_build_emit(sp_graph_builder *builder, const sp_draft_call *call,
                             const sp_argument **number)
{
    const inference *made = infer(builder, call);
    if (!made)
        return NULL;
    if (made->number && number) {
        *number = made->number;
        return NULL;
    }
    sp_node *node = SP_PUSH(builder->arena, &builder->nodes);
    *node = made->node;
    int *operands = SP_NEW(builder->arena, int, node->operand_count + node->output_count);
    int *outputs = operands + node->operand_count;
    node->name = call->name;
    node->module = builder->mode.module;
    node->checkpoint = builder->mode.checkpoint;
    node->operands = operands;
    node->outputs = outputs;
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = call->operands[made->given[i]];
    for (int i = 0; i < node->output_count; i++) {
        const sp_value value = {.name = call->name,
                                .meta = made->outputs[i],
                                .stored_dtype = made->outputs[i]->dtype,
                                .producer = builder->nodes.count - 1,
                                .output = i,
                                .made_up = true};
        outputs[i] = builder->values.count;
        *SP_PUSH(builder->arena, &builder->values) = (sp_draft_value){value, true};
    }
    *SP_PUSH(builder->arena, &builder->origins) =
        (sp_node_origin){.loose = !call->source || builder->mode.depth > 0, .added = !call->source};
    return node;
}

int sp_build_add(sp_graph_builder *builder, const char *op, const char *name,
                 const sp_argument *arguments, int argument_count, const int *operands)
{
    sp_draft_call call = {sp_build_op(builder, op), NULL, argument_count, 0, arguments};
    for (int i = 0; i < argument_count; i++)
        call.operand_count += arguments[i].kind == SP_ARG_TENSOR;
    call.operands = sp_copy(builder->scratch, operands, (size_t)call.operand_count, sizeof(int));
    call.name =
        sp_format(builder->arena, "%.64s_%s", builder->values.items[operands[0]].value.name, name);
    const sp_node *node = sp_build_emit(builder, &call, NULL);
    return node ? node->outputs[0] : -1;
}

int sp_build_cast(sp_graph_builder *builder, int value, sp_dtype dtype)
{
    if (sp_build_meta_of(builder, value)->dtype == dtype)
        return value;
    const int key[] = {value, dtype, builder->mode.grad_enabled};
    const int number = sp_intern(&builder->casts, key, sizeof key, NULL);
    void **earlier = &builder->casts.keys.items[number].value;
    if (!*earlier) {
        const sp_argument arguments[] = {sp_tensor_argument(0),
                                         {.kind = SP_ARG_DTYPE, .dtype = dtype}};
        const int cast =
            sp_build_add(builder, "aten.to.dtype", sp_dtype_name(dtype), arguments, 2, &value);
        *earlier = sp_copy(builder->arena, &cast, 1, sizeof cast);
    }
    return *(const int *)*earlier;
}

int sp_build_lower(sp_graph_builder *builder, int value)
{
    const int cast = sp_build_cast(builder, value, builder->mode.autocast);
    if (cast >= 0 && cast != value)
        builder->origins.items[builder->values.items[cast].value.producer].lowers = true;
    return cast;
}

static bool autocast_changes(sp_dtype dtype)
{
    return sp_dtype_class_of(dtype) == SP_FLOATING && dtype != SP_FLOAT64;
}

static bool names_a_dtype(const sp_draft_call *call)
{
    for (int i = 0; i < call->argument_count; i++)
        if (call->arguments[i].kind == SP_ARG_DTYPE)
            return true;
    return false;
}

bool sp_build_autocast(sp_graph_builder *builder, sp_draft_call *call)
{
    if (!builder->mode.autocast || !call->op->op)
        return true;
    const sp_autocast policy = sp_op_autocast(call->op->op);
    /* As in PyTorch. Earlier plans have the cast, which changes no number but takes memory. */
    if (policy == SP_AUTOCAST_FLOAT32 && builder->options.version >= 2 && names_a_dtype(call))
        return true;
    sp_dtype dtype = policy == SP_AUTOCAST_FLOAT32 ? SP_FLOAT32 : builder->mode.autocast;
    for (int i = 0; policy == SP_AUTOCAST_WIDEST && i < call->operand_count; i++)
        if (sp_build_meta_of(builder, call->operands[i])->dtype == SP_FLOAT32)
            dtype = SP_FLOAT32;
    for (int i = 0; policy != SP_AUTOCAST_NONE && i < call->operand_count; i++) {
        const int value = call->operands[i];
        if (!autocast_changes(sp_build_meta_of(builder, value)->dtype) ||
            (policy == SP_AUTOCAST_LOWER_THREE && i >= 3))
            continue;
        call->operands[i] = policy == SP_AUTOCAST_LOWER ? sp_build_lower(builder, value)
                                                        : sp_build_cast(builder, value, dtype);
        if (call->operands[i] < 0)
            return false;
    }
    return true;
}
