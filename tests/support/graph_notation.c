/* Reads the text form that graphs.h describes. */
#include "base/checked.h"
#include "base/parse.h"
#include "tests/support/graphs.h"
#include "tests/support/test.h"

#include <ctype.h>
#include <stdlib.h>

typedef struct draft_body {
    SP_LIST(sp_source_input) inputs;
    SP_LIST(sp_source_node) nodes;
    const sp_item *outputs;
    int output_count;
} draft_body;

typedef struct notation {
    sp_arena *arena;
    const char *at;
    SP_LIST(draft_body) bodies;
    SP_LIST(sp_source_symbol) symbols;
    SP_LIST(sp_source_mutation) mutations;
    SP_LIST(const char *) numbers; /* the names that are no tensors */
} notation;

static bool is_word_letter(char letter)
{
    return isalnum((unsigned char)letter) || letter == '_' || letter == '.' || letter == '-';
}

static bool take(notation *in, const char *token)
{
    const size_t length = strlen(token);
    in->at += strspn(in->at, " ");
    if (strncmp(in->at, token, length) != 0 ||
        (isalpha((unsigned char)*token) && is_word_letter(in->at[length])))
        return false;
    in->at += length;
    return true;
}

static void expect(notation *in, const char *token)
{
    if (!take(in, token))
        FAIL_TEST("expected '%s' at '%.40s'", token, in->at);
}

static char *word(notation *in)
{
    const char *start = in->at += strspn(in->at, " ");
    while (is_word_letter(*in->at))
        in->at++;
    if (in->at == start)
        FAIL_TEST("expected a word at '%.40s'", start);
    return sp_strndup(in->arena, start, (size_t)(in->at - start));
}

static int64_t integer(notation *in)
{
    return strtoll(in->at, (char **)&in->at, 10);
}

static const sp_source_meta *read_meta(notation *in)
{
    static const char *const short_names[][2] = {{"f32", "float32"},
                                                 {"f64", "float64"},
                                                 {"f16", "float16"},
                                                 {"i64", "int64"},
                                                 {"i32", "int32"}};
    const char *dtype = word(in);
    for (int i = 0; i < SP_COUNT_OF(short_names); i++)
        dtype = strcmp(dtype, short_names[i][0]) == 0 ? short_names[i][1] : dtype;
    sp_source_meta *meta = SP_NEW(in->arena, sp_source_meta, 1);
    sp_source_size *dims = SP_NEW(in->arena, sp_source_size, SP_MAX_RANK);
    *meta = (sp_source_meta){.dtype = sp_dtype_parse(dtype), .dim = dims};
    assert_true(meta->dtype);
    for (expect(in, "["); !take(in, "]"); take(in, ",")) {
        assert_true(meta->rank < SP_MAX_RANK);
        char *size = sp_strndup(in->arena, in->at, strcspn(in->at, ",]")), *end;
        in->at += strlen(size);
        dims[meta->rank].value = strtoll(size, &end, 10);
        dims[meta->rank++].expression = *end ? size : NULL;
    }
    meta->requires_grad = take(in, "grad");
    return meta;
}

static sp_item read_item(notation *in)
{
    if (take(in, "\"")) {
        const char *text = sp_strndup(in->arena, in->at, strcspn(in->at, "\""));
        in->at += strlen(text) + 1;
        return (sp_item){SP_ITEM_TEXT, .text = text};
    }
    char *text = word(in), *end;
    const int64_t whole = strtoll(text, &end, 10);
    if (!*end)
        return (sp_item){SP_ITEM_INTEGER, .integer = whole};
    const double real = strtod(text, &end);
    if (!*end)
        return (sp_item){SP_ITEM_REAL, .real = real};
    if (strcmp(text, "true") == 0 || strcmp(text, "false") == 0)
        return (sp_item){SP_ITEM_FLAG, .flag = *text == 't'};
    if (strcmp(text, "none") == 0)
        return (sp_item){SP_ITEM_NONE};
    if (strncmp(text, "body", 4) == 0 && isdigit((unsigned char)text[4]))
        return (sp_item){SP_ITEM_BODY, .integer = strtoll(text + 4, NULL, 10)};
    const sp_dtype dtype = sp_dtype_parse(text);
    if (dtype && strcmp(text, sp_dtype_name(dtype)) == 0)
        return (sp_item){SP_ITEM_DTYPE, .dtype = dtype};
    for (int i = 0; i < in->symbols.count; i++)
        if (strcmp(text, in->symbols.items[i].name) == 0)
            return (sp_item){SP_ITEM_EXPRESSION, .text = text};
    for (int i = 0; i < in->numbers.count; i++)
        if (strcmp(text, in->numbers.items[i]) == 0)
            return (sp_item){SP_ITEM_SCALAR, .text = text};
    return (sp_item){SP_ITEM_TENSOR, .text = text};
}

static const sp_item *read_items(notation *in, bool many, int *count)
{
    SP_LIST(sp_item) items = {0};
    do {
        const sp_item item = read_item(in);
        *SP_PUSH(in->arena, &items) = item;
    } while (many && take(in, ","));
    *count = items.count;
    return items.items;
}

static sp_source_argument read_argument(notation *in)
{
    sp_source_argument argument = {""};
    const char *start = in->at += strspn(in->at, " ");
    if (isalpha((unsigned char)*start)) {
        const char *name = word(in);
        if (take(in, "="))
            argument.name = name;
        else
            in->at = start;
    }
    argument.is_list = take(in, "[");
    if (argument.is_list && take(in, "]"))
        return argument;
    argument.items = read_items(in, argument.is_list, &argument.count);
    if (argument.is_list)
        expect(in, "]");
    return argument;
}

static const char *full_op_name(sp_arena *arena, const char *op)
{
    static const char *const whole[] = {"_operator.", "higher_order.", "torch.", "math."};
    for (int i = 0; i < SP_COUNT_OF(whole); i++)
        if (strncmp(op, whole[i], strlen(whole[i])) == 0)
            return op;
    if (strchr(op, '.') != strrchr(op, '.'))
        return op;
    return sp_format(arena, "aten.%s%s", op, strchr(op, '.') ? "" : ".default");
}

static bool gives_number(const char *op)
{
    return (strncmp(op, "aten.", 5) != 0 && strchr(op, '.') == strrchr(op, '.') && *op != 'h') ||
           sp_op_is_among(op, " sym_size sym_numel item ");
}

static sp_source_node read_node(notation *in)
{
    SP_LIST(sp_source_result) results = {0};
    SP_LIST(sp_source_argument) arguments = {0};
    const char *name = word(in);
    for (; !take(in, "("); name = word(in)) {
        SP_PUSH(in->arena, &results)->name = name;
        if (!take(in, ","))
            expect(in, "=");
    }
    for (; !take(in, ")"); take(in, ",")) {
        const sp_source_argument argument = read_argument(in);
        *SP_PUSH(in->arena, &arguments) = argument;
    }
    sp_source_node node = {results.count ? results.items[0].name : name,
                           full_op_name(in->arena, name),
                           "",
                           arguments.count,
                           results.count,
                           arguments.items,
                           results.items};
    for (int i = 0; i < results.count && take(in, i ? "," : ":"); i++)
        results.items[i].meta = read_meta(in);
    if (take(in, "@"))
        node.module = word(in);
    if (results.count && (results.items[0].is_scalar = gives_number(node.op)))
        *SP_PUSH(in->arena, &in->numbers) = node.name;
    return node;
}

static sp_source_symbol read_symbol(notation *in)
{
    sp_source_symbol symbol = {word(in), .high = INT64_MAX};
    if ((symbol.has_hint = take(in, "=")))
        symbol.hint = integer(in);
    symbol.low = symbol.has_hint ? sp_min(2, symbol.hint) : 0;
    if (take(in, "in")) {
        symbol.low = integer(in);
        expect(in, "..");
        symbol.high = integer(in);
    }
    return symbol;
}

static sp_source_input read_input(notation *in, sp_value_kind kind)
{
    sp_source_input input = {word(in), "", "", kind};
    if (kind != SP_VALUE_INPUT)
        input.target = input.name;
    if (in->bodies.count > 1)
        return input;
    input.meta = read_meta(in);
    if (kind == SP_VALUE_PARAMETER && !take(in, "frozen"))
        ((sp_source_meta *)input.meta)->requires_grad = true;
    if (take(in, "tied"))
        input.tied_to = word(in);
    return input;
}

static void read_statement(notation *in)
{
    static const char *const kinds[] = {[SP_VALUE_INPUT] = "input",
                                        [SP_VALUE_PARAMETER] = "param",
                                        [SP_VALUE_BUFFER] = "buffer",
                                        [SP_VALUE_CONSTANT] = "constant"};
    draft_body *body = &in->bodies.items[in->bodies.count - 1];
    for (int kind = SP_VALUE_INPUT; kind <= SP_VALUE_CONSTANT; kind++) {
        if (take(in, kinds[kind])) {
            *SP_PUSH(in->arena, &body->inputs) = read_input(in, kind);
            return;
        }
    }
    if (take(in, "symbol")) {
        *SP_PUSH(in->arena, &in->symbols) = read_symbol(in);
    } else if (take(in, "return")) {
        body->outputs = read_items(in, true, &body->output_count);
    } else if (take(in, "body")) {
        (void)SP_PUSH(in->arena, &in->bodies);
    } else if (take(in, "mutate")) {
        sp_source_mutation *mutation = SP_PUSH(in->arena, &in->mutations);
        mutation->input = word(in);
        mutation->value = word(in);
    } else {
        *SP_PUSH(in->arena, &body->nodes) = read_node(in);
    }
}

const sp_source *test_source(sp_arena *arena, const char *text)
{
    notation in = {arena, text};
    (void)SP_PUSH(arena, &in.bodies);
    while (*(in.at += strspn(in.at, " ;\n")))
        read_statement(&in);
    sp_source_body *bodies = SP_NEW(arena, sp_source_body, in.bodies.count);
    for (int i = 0; i < in.bodies.count; i++) {
        const draft_body *body = &in.bodies.items[i];
        bodies[i] = (sp_source_body){body->inputs.count, body->nodes.count, body->output_count,
                                     body->inputs.items, body->nodes.items, body->outputs};
    }
    const sp_source source = {in.bodies.count, in.symbols.count, in.mutations.count,
                              bodies,          in.symbols.items, in.mutations.items};
    return sp_copy(arena, &source, 1, sizeof source);
}
