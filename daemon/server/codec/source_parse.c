/* Reads a packed Graph straight into a source. Unpacking it first would take twice as long as all
 * the rest of a cache hit. The field numbers are those of graph.proto. */
#include "base/intern.h"
#include "base/utf8.h"
#include "daemon/server/codec/graph_decode.h"
#include "proto/wire.h"

#include <string.h>

/* After a failure nothing more is read, so that only the callers who name a place need check. */
typedef struct parser {
    sp_arena *arena;
    sp_error *error;
    bool failed;
    char *strings; /* has room for all of them, since each loses at least its tag */
    int body_count;
    sp_intern_table metas; /* by their bytes: layers repeat a few */
} parser;

#define refuse(in, ...) ((void)((in)->failed = (in)->failed || !sp_fail((in)->error, __VA_ARGS__)))

static void refuse_malformed(parser *in)
{
    refuse(in, SP_INVALID, "not a well-formed Graph message; it may be cut off");
}

static inline __attribute__((always_inline)) bool next(parser *in, sp_wire *wire)
{
    if (!in->failed && sp_wire_next(wire))
        return true;
    if (wire->malformed)
        refuse_malformed(in);
    return false;
}

enum { MOST_FIELDS = 5 };

/* How often each message or string field occurs, by its number. */
typedef struct census {
    int of[MOST_FIELDS];
} census;

static census count_fields(sp_bytes message)
{
    census counts = {0};
    for (sp_wire wire = sp_wire_of(message); sp_wire_next(&wire);)
        if ((wire.tag & 7) == SP_BYTES_TAG(0) && wire.tag >> 3 < MOST_FIELDS)
            counts.of[wire.tag >> 3]++;
    return counts;
}

static const char *read_text(parser *in, sp_bytes contents)
{
    if (!sp_utf8_is_valid(contents.data, contents.length)) {
        refuse(in, SP_INVALID, "a graph's strings must be UTF-8 text without NULs");
        return "";
    }
    char *text = memcpy(in->strings, contents.data, contents.length);
    in->strings += contents.length + 1;
    return text;
}

static sp_dtype dtype_named(parser *in, const char *name)
{
    sp_dtype dtype = SP_NO_DTYPE;
    in->failed = in->failed || !sp_dtype_decode(name, &dtype, in->error);
    return dtype;
}

static sp_source_size read_size(parser *in, sp_bytes message)
{
    sp_source_size size = {0};
    for (sp_wire wire = sp_wire_of(message); next(in, &wire);) {
        if (wire.tag == SP_VARINT_TAG(1))
            size = (sp_source_size){(int64_t)wire.number};
        else if (wire.tag == SP_BYTES_TAG(2))
            size = (sp_source_size){0, read_text(in, wire.contents)};
    }
    return size;
}

static const sp_source_size *read_optional_size(parser *in, sp_bytes message)
{
    const sp_source_size size = read_size(in, message);
    return sp_copy(in->arena, &size, 1, sizeof size);
}

static const sp_source_meta *read_meta(parser *in, sp_bytes message)
{
    void **known = sp_intern_value(&in->metas, message.data, message.length);
    if (*known)
        return *known;
    const int rank = count_fields(message).of[1];
    if (rank > SP_MAX_RANK) {
        refuse(in, SP_TOO_LARGE, "a tensor has %d dimensions; the limit is %d", rank, SP_MAX_RANK);
        return NULL;
    }
    sp_source_meta *meta = *known = SP_NEW(in->arena, sp_source_meta, 1);
    sp_source_size *dims = SP_NEW(in->arena, sp_source_size, rank);
    const char *dtype = "";
    for (sp_wire wire = sp_wire_of(message); next(in, &wire);) {
        if (wire.tag == SP_BYTES_TAG(1))
            dims[meta->rank++] = read_size(in, wire.contents);
        else if (wire.tag == SP_BYTES_TAG(2))
            dtype = read_text(in, wire.contents);
        else if (wire.tag == SP_VARINT_TAG(3))
            meta->requires_grad = wire.number != 0;
        else if (wire.tag == SP_VARINT_TAG(4) && wire.number <= SP_STRIDES_OTHER)
            meta->strides = (sp_strides)wire.number;
    }
    meta->dim = dims;
    meta->dtype = dtype_named(in, dtype);
    return meta;
}

static sp_item read_item(parser *in, sp_bytes message)
{
    static const sp_item_kind text_kinds[] = {
        [SHARDPLAN__V1__ITEM__KIND_TEXT] = SP_ITEM_TEXT,
        [SHARDPLAN__V1__ITEM__KIND_DEVICE] = SP_ITEM_DEVICE,
        [SHARDPLAN__V1__ITEM__KIND_LAYOUT] = SP_ITEM_LAYOUT,
        [SHARDPLAN__V1__ITEM__KIND_MEMORY_FORMAT] = SP_ITEM_MEMORY_FORMAT,
        [SHARDPLAN__V1__ITEM__KIND_TENSOR] = SP_ITEM_TENSOR,
        [SHARDPLAN__V1__ITEM__KIND_SCALAR] = SP_ITEM_SCALAR,
        [SHARDPLAN__V1__ITEM__KIND_EXPRESSION] = SP_ITEM_EXPRESSION,
    };
    sp_item item = {SP_ITEM_NONE};
    for (sp_wire wire = sp_wire_of(message); next(in, &wire);) {
        const uint32_t field = wire.tag >> 3;
        switch (wire.tag) {
        case SP_VARINT_TAG(SHARDPLAN__V1__ITEM__KIND_NONE):
            item = (sp_item){SP_ITEM_NONE};
            break;
        case SP_VARINT_TAG(SHARDPLAN__V1__ITEM__KIND_FLAG):
            item = (sp_item){SP_ITEM_FLAG, .flag = wire.number != 0};
            break;
        case SP_VARINT_TAG(SHARDPLAN__V1__ITEM__KIND_INTEGER):
            item = (sp_item){SP_ITEM_INTEGER, .integer = (int64_t)wire.number};
            break;
        case SP_FIXED64_TAG(SHARDPLAN__V1__ITEM__KIND_REAL):
            item.kind = SP_ITEM_REAL;
            memcpy(&item.real, &wire.number, sizeof item.real);
            break;
        case SP_BYTES_TAG(SHARDPLAN__V1__ITEM__KIND_DTYPE):
            item = (sp_item){SP_ITEM_DTYPE, .dtype = dtype_named(in, read_text(in, wire.contents))};
            break;
        case SP_VARINT_TAG(SHARDPLAN__V1__ITEM__KIND_BODY):
            item = (sp_item){SP_ITEM_BODY, .integer = (uint32_t)wire.number};
            if (!item.integer || item.integer >= in->body_count)
                refuse(in, SP_INVALID, "there is no subgraph %u", (uint32_t)wire.number);
            break;
        case SP_VARINT_TAG(SHARDPLAN__V1__ITEM__KIND_OPERAND):
            refuse(in, SP_INVALID, "Item.operand is not for graphs; name the tensor");
            break;
        default:
            if (wire.tag == SP_BYTES_TAG(field) && field < sizeof text_kinds / sizeof *text_kinds &&
                text_kinds[field])
                item = (sp_item){text_kinds[field], .text = read_text(in, wire.contents)};
        }
    }
    return item;
}

static void read_item_list(parser *in, sp_bytes message, sp_source_argument *argument)
{
    sp_item *items = SP_NEW(in->arena, sp_item, count_fields(message).of[1]);
    *argument = (sp_source_argument){argument->name, true, 0, items};
    for (sp_wire wire = sp_wire_of(message); next(in, &wire);)
        if (wire.tag == SP_BYTES_TAG(1))
            items[argument->count++] = read_item(in, wire.contents);
}

/* `item` is the room for its item, unless it is a list. */
static void read_argument(parser *in, sp_bytes message, sp_item *item, sp_source_argument *argument)
{
    *argument = (sp_source_argument){"", false, 1, item};
    for (sp_wire wire = sp_wire_of(message); next(in, &wire);) {
        if (wire.tag == SP_BYTES_TAG(1)) {
            argument->name = read_text(in, wire.contents);
        } else if (wire.tag == SP_BYTES_TAG(2)) {
            *item = read_item(in, wire.contents);
            *argument = (sp_source_argument){argument->name, false, 1, item};
        } else if (wire.tag == SP_BYTES_TAG(3)) {
            read_item_list(in, wire.contents, argument);
        }
    }
}

static void read_result(parser *in, sp_bytes message, sp_source_result *result)
{
    result->name = "";
    for (sp_wire wire = sp_wire_of(message); next(in, &wire);) {
        if (wire.tag == SP_BYTES_TAG(1))
            result->name = read_text(in, wire.contents);
        else if (wire.tag == SP_BYTES_TAG(2))
            result->meta = read_meta(in, wire.contents);
        else if (wire.tag == SP_VARINT_TAG(3))
            result->is_scalar = wire.number != 0;
        else if (wire.tag == SP_BYTES_TAG(4))
            result->scalar = read_optional_size(in, wire.contents);
    }
    result->is_scalar |= result->scalar != NULL;
    if (result->is_scalar)
        result->meta = NULL;
}

static void read_node(parser *in, sp_bytes message, sp_source_node *node)
{
    const census counts = count_fields(message);
    sp_source_argument *arguments = SP_NEW(in->arena, sp_source_argument, counts.of[3]);
    sp_item *items = SP_NEW(in->arena, sp_item, counts.of[3]);
    sp_source_result *results = SP_NEW(in->arena, sp_source_result, counts.of[4]);
    *node = (sp_source_node){"", "", "", 0, 0, arguments, results};
    for (sp_wire wire = sp_wire_of(message); next(in, &wire);) {
        if (wire.tag == SP_BYTES_TAG(1))
            node->name = read_text(in, wire.contents);
        else if (wire.tag == SP_BYTES_TAG(2))
            node->op = sp_op_decode(in->arena, read_text(in, wire.contents));
        else if (wire.tag == SP_BYTES_TAG(3))
            read_argument(in, wire.contents, items++, &arguments[node->argument_count++]);
        else if (wire.tag == SP_BYTES_TAG(4))
            read_result(in, wire.contents, &results[node->result_count++]);
        else if (wire.tag == SP_BYTES_TAG(5))
            node->module = read_text(in, wire.contents);
        else if (wire.tag == SP_VARINT_TAG(6))
            node->checkpoint = (uint32_t)wire.number;
    }
    if (!*node->name)
        node->name = node->result_count && *results->name ? results->name : node->op;
    if (!*node->op)
        refuse(in, SP_INVALID, "it has no op");
    if (in->failed)
        sp_error_prefix(in->error, "node '%s'", node->name);
}

static void read_input(parser *in, sp_bytes message, sp_source_input *input)
{
    *input = (sp_source_input){"", "", "", SP_VALUE_INPUT};
    for (sp_wire wire = sp_wire_of(message); next(in, &wire);) {
        if (wire.tag == SP_BYTES_TAG(1))
            input->name = read_text(in, wire.contents);
        else if (wire.tag == SP_VARINT_TAG(2) && wire.number > SHARDPLAN__V1__INPUT__KIND__CONSTANT)
            refuse(in, SP_INVALID, "its kind %d is unknown", (int)wire.number);
        else if (wire.tag == SP_VARINT_TAG(2))
            input->kind = (sp_value_kind)(SP_VALUE_INPUT + wire.number);
        else if (wire.tag == SP_BYTES_TAG(3))
            input->target = read_text(in, wire.contents);
        else if (wire.tag == SP_BYTES_TAG(4))
            input->meta = read_meta(in, wire.contents);
        else if (wire.tag == SP_BYTES_TAG(5))
            input->tied_to = read_text(in, wire.contents);
        else if (wire.tag == SP_BYTES_TAG(6))
            input->scalar = read_optional_size(in, wire.contents);
    }
    if (input->meta && !*input->name)
        refuse(in, SP_INVALID, "a tensor needs a name");
    if (in->failed)
        sp_error_prefix(in->error, "input '%s'", input->name);
}

static void read_body(parser *in, sp_bytes message, sp_source_body *body)
{
    const census counts = count_fields(message);
    if (counts.of[1] > SP_MAX_NODES || counts.of[2] > SP_MAX_NODES) {
        refuse(in, SP_TOO_LARGE, "the graph has more than %d nodes", SP_MAX_NODES);
        return;
    }
    sp_source_input *inputs = SP_NEW(in->arena, sp_source_input, counts.of[1]);
    sp_source_node *nodes = SP_NEW(in->arena, sp_source_node, counts.of[2]);
    sp_item *outputs = SP_NEW(in->arena, sp_item, counts.of[3]);
    *body = (sp_source_body){0, 0, 0, inputs, nodes, outputs};
    for (sp_wire wire = sp_wire_of(message); next(in, &wire);) {
        if (wire.tag == SP_BYTES_TAG(1))
            read_input(in, wire.contents, &inputs[body->input_count++]);
        else if (wire.tag == SP_BYTES_TAG(2))
            read_node(in, wire.contents, &nodes[body->node_count++]);
        else if (wire.tag == SP_BYTES_TAG(3))
            outputs[body->output_count++] = read_item(in, wire.contents);
    }
}

/* Symbols and mutations are few, and are left to protobuf-c. */
static const void *unpack(parser *in, const ProtobufCMessageDescriptor *type, sp_bytes message)
{
    const void *unpacked = sp_message_unpack(in->arena, type, message, in->error);
    in->failed = !unpacked;
    return unpacked ? unpacked : sp_message_new(in->arena, type);
}

bool sp_source_parse(sp_arena *arena, sp_bytes message, sp_source *source, sp_error *error)
{
    const census counts = count_fields(message);
    parser in = {arena, error, false, sp_alloc(arena, message.length, 1), counts.of[1], {arena}};
    sp_source_body *bodies = SP_NEW(arena, sp_source_body, counts.of[1]);
    sp_source_symbol *symbols = SP_NEW(arena, sp_source_symbol, counts.of[2]);
    sp_source_mutation *mutations = SP_NEW(arena, sp_source_mutation, counts.of[3]);
    *source = (sp_source){0, 0, 0, bodies, symbols, mutations};
    for (sp_wire wire = sp_wire_of(message); next(&in, &wire);) {
        if (wire.tag == SP_BYTES_TAG(1)) {
            read_body(&in, wire.contents, &bodies[source->body_count++]);
        } else if (wire.tag == SP_BYTES_TAG(2)) {
            symbols[source->symbol_count++] =
                sp_symbol_decode(unpack(&in, &shardplan__v1__symbol__descriptor, wire.contents));
        } else if (wire.tag == SP_BYTES_TAG(3)) {
            const Shardplan__V1__Mutation *mutation =
                unpack(&in, &shardplan__v1__mutation__descriptor, wire.contents);
            mutations[source->mutation_count++] =
                (sp_source_mutation){mutation->input, mutation->value};
        } else if (wire.tag == SP_VARINT_TAG(4)) {
            source->ties_known = wire.number != 0;
        }
    }
    if (!source->body_count)
        refuse(&in, SP_INVALID, "the graph is missing, or has no body");
    return !in.failed;
}
