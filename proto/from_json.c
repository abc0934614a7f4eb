/* Reads any message from JSON, in one pass of yajl's streaming parser. */
#include "base/file.h"
#include "base/suggest.h"
#include "base/text.h"
#include "base/utf8.h"
#include "proto/field.h"
#include "proto/json.h"
#include "proto/scalar.h"

#include <yajl/yajl_parse.h>

/* Deeper and wider than any message of the schema. */
enum { MAX_DEPTH = 32, MAX_FIELDS = 128, MAX_FILE_BYTES = 1 << 30 };

/* An object that is open: a message, or a map as its newest entry. */
typedef struct frame {
    ProtobufCMessage *message;
    const ProtobufCFieldDescriptor *field; /* whose value comes next */
    bool in_list, in_map;                  /* within that field's brackets */
    bool seen[MAX_FIELDS];
} frame;

typedef struct reader {
    sp_arena *arena;
    const ProtobufCMessageDescriptor *type;
    ProtobufCMessage *root;
    frame frames[MAX_DEPTH];
    int depth;
    sp_error *error;
} reader;

/* Where a value goes. */
typedef struct target {
    const ProtobufCFieldDescriptor *field;
    void *value;
} target;

static frame *innermost(reader *in)
{
    return &in->frames[in->depth - 1];
}

/* The capacity is the count, rounded up to a power of two. */
static void *append(sp_arena *arena, void *message, const ProtobufCFieldDescriptor *field)
{
    size_t *count = sp_field_quantifier(message, field);
    char **values = sp_field_member(message, field);
    const size_t size = sp_field_value_size(field);
    if ((*count & (*count - 1)) == 0) {
        char *moved = sp_alloc(arena, *count ? 2 * *count : 1, size);
        *values = *count ? memcpy(moved, *values, *count * size) : moved;
    }
    return *values + (*count)++ * size;
}

static bool next_target(reader *in, target *out)
{
    if (!in->depth)
        return sp_fail(in->error, SP_INVALID, "expected an object {...} that holds a %s",
                       in->type->short_name);
    frame *top = innermost(in);
    const ProtobufCFieldDescriptor *field = top->field;
    if (top->in_map) {
        ProtobufCMessage **entries = *(ProtobufCMessage ***)sp_field_member(top->message, field);
        const size_t count = *(size_t *)sp_field_quantifier(top->message, field);
        const ProtobufCFieldDescriptor *value = &entries[count - 1]->descriptor->fields[1];
        *out = (target){value, sp_field_member(entries[count - 1], value)};
        return true;
    }
    if (sp_field_is_repeated(field)) {
        if (!top->in_list)
            return sp_fail(in->error, SP_INVALID, "expected %s",
                           sp_field_is_map(field) ? "an object {...}" : "a list [...]");
        *out = (target){field, append(in->arena, top->message, field)};
        return true;
    }
    if (sp_field_is_in_oneof(field)) {
        uint32_t *chosen = sp_field_quantifier(top->message, field);
        if (*chosen)
            return sp_fail(
                in->error, SP_INVALID, "cannot be given together with '%s'",
                protobuf_c_message_descriptor_get_field(top->message->descriptor, *chosen)->name);
        *chosen = field->id;
    }
    *out = (target){field, sp_field_member(top->message, field)};
    return true;
}

static int on_scalar(void *context, const char *text, size_t length)
{
    reader *in = context;
    target next;
    if (!sp_utf8_is_valid(text, length))
        return sp_fail(in->error, SP_INVALID, "must be UTF-8 text without NULs");
    return next_target(in, &next) &&
           sp_scalar_parse(in->arena, next.field, sp_strndup(in->arena, text, length), next.value,
                           in->error);
}

static int on_string(void *context, const unsigned char *text, size_t length)
{
    return on_scalar(context, (const char *)text, length);
}

static int on_boolean(void *context, int truth)
{
    const char *word = truth ? "true" : "false";
    return on_scalar(context, word, strlen(word));
}

/* null leaves a field unset. */
static int on_null(void *context)
{
    reader *in = context;
    if (in->depth && !innermost(in)->in_list && !innermost(in)->in_map)
        return true;
    return sp_fail(in->error, SP_INVALID, "null is not allowed here");
}

static bool open_message(reader *in, const ProtobufCMessageDescriptor *type,
                         ProtobufCMessage **message)
{
    if (in->depth == MAX_DEPTH || type->n_fields > MAX_FIELDS)
        return sp_fail(in->error, SP_TOO_LARGE, "nested more than %d deep", MAX_DEPTH);
    *message = sp_message_new(in->arena, type);
    in->frames[in->depth++] = (frame){.message = *message};
    return true;
}

static int on_object_start(void *context)
{
    reader *in = context;
    if (!in->depth)
        return open_message(in, in->type, &in->root);
    frame *top = innermost(in);
    if (!top->in_map && !top->in_list && sp_field_is_map(top->field)) {
        top->in_map = true;
        return true;
    }
    target next;
    if (!next_target(in, &next))
        return false;
    if (next.field->type != PROTOBUF_C_TYPE_MESSAGE)
        return sp_fail(in->error, SP_INVALID, "expected a plain value, not an object");
    return open_message(in, next.field->descriptor, next.value);
}

static int on_object_end(void *context)
{
    reader *in = context;
    if (innermost(in)->in_map)
        innermost(in)->in_map = false;
    else
        in->depth--;
    return true;
}

static bool start_map_entry(reader *in, char *key)
{
    const frame *top = innermost(in);
    const ProtobufCMessageDescriptor *type = top->field->descriptor;
    void *entry = sp_message_new(in->arena, type);
    *(void **)append(in->arena, top->message, top->field) = entry;
    return sp_scalar_parse(in->arena, &type->fields[0], key,
                           sp_field_member(entry, &type->fields[0]), in->error);
}

static bool fail_unknown_key(reader *in, const ProtobufCMessageDescriptor *type, const char *key)
{
    sp_suggestion suggestion = {key};
    sp_text known = {in->arena};
    for (unsigned i = 0; i < type->n_fields; i++) {
        sp_suggestion_offer(&suggestion, type->fields[i].name);
        sp_text_printf(&known, "%s%s", i ? ", " : "; the keys are ", type->fields[i].name);
    }
    return sp_fail(in->error, SP_INVALID, "unknown key '%.80s'%s", key,
                   suggestion.nearest ? sp_suggestion_text(in->arena, &suggestion)
                                      : sp_text_string(&known));
}

static int on_key(void *context, const unsigned char *bytes, size_t length)
{
    reader *in = context;
    frame *top = innermost(in);
    if (!sp_utf8_is_valid(bytes, length))
        return sp_fail(in->error, SP_INVALID, "a key must be UTF-8 text without NULs");
    if (top->in_map)
        return start_map_entry(in, sp_strndup(in->arena, (const char *)bytes, length));

    char key[128] = "";
    memcpy(key, bytes, length < sizeof key ? length : sizeof key - 1);
    const ProtobufCMessageDescriptor *type = top->message->descriptor;
    top->field = protobuf_c_message_descriptor_get_field_by_name(type, key);
    for (unsigned i = 0; !top->field && i < type->n_fields; i++)
        if (sp_names_match_loosely(type->fields[i].name, key))
            top->field = &type->fields[i];
    if (!top->field)
        return fail_unknown_key(in, type, key);
    if (top->seen[top->field - type->fields])
        return sp_fail(in->error, SP_INVALID, "given twice");
    top->seen[top->field - type->fields] = true;
    return true;
}

static int on_list_start(void *context)
{
    reader *in = context;
    frame *top = in->depth ? innermost(in) : NULL;
    if (!top || top->in_list || top->in_map || !sp_field_is_repeated(top->field))
        return sp_fail(in->error, SP_INVALID, "a list is not allowed here");
    top->in_list = true;
    return true;
}

static int on_list_end(void *context)
{
    innermost(context)->in_list = false;
    return true;
}

/* Puts "line 12, nodes[3].op" before the error. */
static void locate_error(reader *in, sp_bytes text, size_t offset)
{
    size_t line = 1;
    for (size_t i = 0; i + 1 < offset && i < text.length; i++)
        line += ((const char *)text.data)[i] == '\n';
    sp_text path = {in->arena};
    for (const frame *each = in->frames; each < in->frames + in->depth && each->field; each++) {
        sp_text_printf(&path, "%s%s", path.length ? "." : ", ", each->field->name);
        const size_t *count = sp_field_quantifier(each->message, each->field);
        if (each->in_list && *count)
            sp_text_printf(&path, "[%zu]", *count - 1);
    }
    sp_error_prefix(in->error, "line %zu%s", line, sp_text_string(&path));
}

static void word_syntax_error(yajl_handle parser, sp_error *error)
{
    const char *reason = (const char *)yajl_get_error(parser, false, NULL, 0);
    const char *after_kind = strstr(reason, ": ");
    reason = after_kind ? after_kind + 2 : reason;
    if (strstr(reason, "EOF"))
        reason = "it ends too early; the file may be cut off";
    else if (strstr(reason, "invalid object key") || strstr(reason, "unallowed token"))
        reason = "unexpected text; look for a comma before a closing bracket, or missing quotes";
    sp_error_set(error, SP_INVALID, "not valid JSON: %.*s", (int)strcspn(reason, "\n"), reason);
}

void *sp_message_from_json(sp_arena *arena, const ProtobufCMessageDescriptor *type, sp_bytes text,
                           sp_error *error)
{
    static const yajl_callbacks callbacks = {
        .yajl_null = on_null,
        .yajl_boolean = on_boolean,
        .yajl_number = on_scalar,
        .yajl_string = on_string,
        .yajl_start_map = on_object_start,
        .yajl_map_key = on_key,
        .yajl_end_map = on_object_end,
        .yajl_start_array = on_list_start,
        .yajl_end_array = on_list_end,
    };
    text = sp_utf8_from_file(arena, text);
    reader in = {.arena = arena, .type = type, .error = error};
    yajl_alloc_funcs allocator = sp_json_allocator(arena);
    yajl_handle parser = yajl_alloc(&callbacks, &allocator, &in);
    yajl_config(parser, yajl_allow_comments, true);

    yajl_status status = yajl_parse(parser, text.data, text.length);
    const size_t offset = yajl_get_bytes_consumed(parser);
    if (status == yajl_status_ok)
        status = yajl_complete_parse(parser);
    if (status == yajl_status_ok)
        return in.root;
    if (status == yajl_status_error)
        word_syntax_error(parser, error);
    locate_error(&in, text, offset);
    return NULL;
}

/* Binary messages can start with a line break and a brace too, but soon hold a control byte. */
static bool looks_like_text(sp_bytes contents)
{
    const uint8_t *bytes = contents.data;
    for (size_t i = 0; i < contents.length && i < 4096; i++)
        if (bytes[i] < ' ' && bytes[i] != '\t' && bytes[i] != '\n' && bytes[i] != '\r')
            return false;
    return true;
}

void *sp_message_from_contents(sp_arena *arena, const ProtobufCMessageDescriptor *type,
                               sp_bytes contents, sp_error *error)
{
    if (!contents.length) {
        sp_error_set(error, SP_INVALID, "the file is empty");
        return NULL;
    }
    const sp_bytes text = sp_utf8_from_file(arena, contents);
    if (!looks_like_text(text))
        return sp_message_unpack(arena, type, contents, error);
    void *message = sp_message_from_json(arena, type, text, error);
    /* A short message that is only its first field, a string, has no control byte but the tag. */
    sp_error as_binary;
    if (!message && *(const char *)contents.data == '\n' && !memchr(text.data, '{', text.length))
        message = sp_message_unpack(arena, type, contents, &as_binary);
    return message;
}

void *sp_message_from_file(sp_arena *arena, const ProtobufCMessageDescriptor *type,
                           const char *path, sp_error *error)
{
    sp_bytes contents;
    if (!sp_file_read(arena, path, MAX_FILE_BYTES, &contents, error))
        return NULL;
    void *message = sp_message_from_contents(arena, type, contents, error);
    if (!message)
        sp_error_prefix(error, "%s", path);
    return message;
}
