/* The Meta service and its cache.
 *
 * An answer is kept under its request's own bytes, which hold the op, the typed arguments and every
 * meta with its distribution. A canonical key would cost as much as the answer does. */
#include "daemon/server/service.h"

#include "base/text.h"
#include "base/utf8.h"
#include "daemon/server/cache.h"
#include "daemon/server/meta/answers.h"
#include "proto/wire.h"

#include <openssl/sha.h>

/* Field numbers in meta.proto. */
enum { CALL_FIELD = 1, NO_CACHE_FIELD = 2, ANSWER_FIELD = 1, ERROR_FIELD = 1 };

static double guess_seconds(sp_bytes request)
{
    static const double BYTES_PER_SECOND = 30e6;
    return (double)(request.length + 1) / BYTES_PER_SECOND;
}

static sp_digest key_of(const char *kind, sp_bytes request)
{
    enum { LONG_REQUEST = 16 << 10 };
    sp_hasher hasher;
    sp_hasher_start(&hasher, kind);
    sp_hash_string(&hasher, SP_VERSION);
    sp_hash_int(&hasher, SP_RULES_VERSION);
    sp_hash_int(&hasher, (int64_t)request.length);
    /* Processors have instructions for SHA-256: a miss on a large graph then costs little more. */
    uint8_t shortened[SHA256_DIGEST_LENGTH];
    if (request.length >= LONG_REQUEST && SHA256(request.data, request.length, shortened))
        request = (sp_bytes){shortened, sizeof shortened};
    sp_hash_bytes(&hasher, request.data, request.length);
    return sp_hasher_finish(&hasher);
}

/* A packed OpMeta, which holds the error if the call is refused. NULL `cache`: none. */
static sp_bytes answer_packed_call(sp_arena *arena, sp_cache *cache, sp_bytes packed)
{
    sp_blob blob = {SP_BLOB_META};
    if (cache) {
        blob.key = key_of("op meta", packed);
        if (sp_cache_get(cache, arena, blob.kind, &blob.key, &blob.contents))
            return blob.contents;
    }
    const double start = sp_now();
    sp_error error;
    Shardplan__V1__OpMeta answer = SHARDPLAN__V1__OP_META__INIT;
    const Shardplan__V1__OpCall *call =
        sp_message_unpack(arena, &shardplan__v1__op_call__descriptor, packed, &error);
    if (!call || !sp_answer_op(arena, call, &answer, &error)) {
        shardplan__v1__op_meta__init(&answer);
        answer.error = (char *)sp_printable(arena, error.message);
    }
    blob.contents = sp_message_pack(arena, &answer);
    if (cache && call) {
        blob.summary = sp_printable(arena, call->op);
        blob.seconds = sp_now() - start;
        sp_cache_put(cache, &blob);
    }
    return blob.contents;
}

/* Checks the outside of an OpRequest or OpsRequest, and finds the cache that it wants. */
static bool read_envelope(sp_request *request, sp_bytes message, sp_cache **cache, sp_error *error)
{
    sp_wire wire = sp_wire_of(message);
    *cache = sp_request_cache(request);
    while (sp_wire_next(&wire))
        if (wire.tag == SP_VARINT_TAG(NO_CACHE_FIELD))
            *cache = wire.number ? NULL : sp_request_cache(request);
    return !wire.malformed ||
           sp_fail(error, SP_INVALID, "not a well-formed request; it may be cut off");
}

static bool infer_op(sp_request *request, const void *message, sp_error *error)
{
    const sp_bytes *packed = message;
    sp_text call = {sp_request_arena(request)};
    sp_cache *cache;
    if (!read_envelope(request, *packed, &cache, error))
        return false;
    for (sp_wire wire = sp_wire_of(*packed); sp_wire_next(&wire);)
        if (wire.tag == SP_BYTES_TAG(CALL_FIELD))
            sp_text_append(&call, wire.contents.data, wire.contents.length);
    const sp_bytes answer =
        answer_packed_call(call.arena, cache, (sp_bytes){call.bytes, call.length});
    sp_wire first = sp_wire_of(answer);
    if (sp_wire_next(&first) && first.tag == SP_BYTES_TAG(ERROR_FIELD))
        return sp_fail(error, SP_INVALID, "%.*s", (int)first.contents.length,
                       (const char *)first.contents.data);
    sp_request_send_packed(request, &answer, 1);
    return true;
}

static bool answer_ops(sp_request *request, const void *message, sp_error *error)
{
    const sp_bytes *packed = message;
    const sp_stop stop = sp_request_stop(request);
    sp_text answers = {sp_request_arena(request)};
    sp_arena *scratch = sp_arena_child(answers.arena);
    sp_cache *cache;
    if (!read_envelope(request, *packed, &cache, error))
        return false;
    for (sp_wire wire = sp_wire_of(*packed); sp_wire_next(&wire); sp_arena_reset(scratch)) {
        if (sp_stop_cancelled(&stop))
            return sp_fail(error, SP_CANCELLED, "cancelled");
        if (wire.tag != SP_BYTES_TAG(CALL_FIELD))
            continue;
        const sp_bytes answer = answer_packed_call(scratch, cache, wire.contents);
        const sp_bytes header = sp_message_field_header(scratch, ANSWER_FIELD, answer.length);
        sp_text_append(&answers, header.data, header.length);
        sp_text_append(&answers, answer.data, answer.length);
    }
    sp_request_send_packed(request, &(sp_bytes){answers.bytes, answers.length}, 1);
    return true;
}

static bool infer_ops(sp_request *request, const void *message, sp_error *error)
{
    const double seconds = guess_seconds(*(const sp_bytes *)message);
    return sp_request_continue(
        request, &(sp_continuation){SP_LANE_BULK, answer_ops, message, seconds}, error);
}

static bool compute_graph(sp_request *request, const Shardplan__V1__GraphMetaRequest *asked,
                          sp_bytes graph, sp_blob *blob, sp_error *error)
{
    sp_arena *arena = sp_request_arena(request);
    const sp_stop stop = sp_request_stop(request);
    const double start = sp_now();
    Shardplan__V1__GraphMeta answer = SHARDPLAN__V1__GRAPH_META__INIT;
    if (!sp_answer_graph(arena, asked, graph, &stop, &answer, error))
        return false;
    blob->contents = sp_message_pack(arena, &answer);
    blob->summary = sp_format(arena, "%s%s, %zu tensors", *asked->layer ? "layer " : "graph",
                              sp_printable(arena, asked->layer), answer.n_tensors);
    blob->seconds = sp_now() - start;
    return true;
}

typedef struct graph_question {
    const Shardplan__V1__GraphMetaRequest *asked;
    sp_bytes message, graph;
    sp_digest key;
} graph_question;

static bool send_graph(sp_request *request, sp_bytes contents, bool cached)
{
    Shardplan__V1__GraphMeta ending = SHARDPLAN__V1__GRAPH_META__INIT;
    ending.cached = cached;
    ending.seconds = sp_request_seconds(request);
    const sp_bytes parts[] = {contents, sp_message_pack(sp_request_arena(request), &ending)};
    sp_request_send_packed(request, parts, 2);
    return true;
}

static bool answer_graph_miss(sp_request *request, const void *context, sp_error *error)
{
    const graph_question *question = context;
    sp_blob blob = {SP_BLOB_META, question->key};
    if (!compute_graph(request, question->asked, question->graph, &blob, error))
        return false;
    if (!question->asked->no_cache)
        sp_cache_put(sp_request_cache(request), &blob);
    return send_graph(request, blob.contents, false);
}

static bool look_graph_up(sp_request *request, const graph_question *question, sp_error *error)
{
    const bool uses_cache = !question->asked->no_cache;
    sp_bytes contents;
    if (uses_cache && sp_cache_get(sp_request_cache(request), sp_request_arena(request),
                                   SP_BLOB_META, &question->key, &contents))
        return send_graph(request, contents, true);
    const sp_continuation miss = {SP_LANE_BULK, answer_graph_miss, question,
                                  guess_seconds(question->message)};
    return sp_request_continue(request, &miss, error);
}

static bool infer_graph(sp_request *request, const void *message, sp_error *error)
{
    sp_arena *arena = sp_request_arena(request);
    graph_question *question = SP_NEW(arena, graph_question, 1);
    question->message = *(const sp_bytes *)message;
    question->asked = sp_graph_request_unpack(arena, &shardplan__v1__graph_meta_request__descriptor,
                                              question->message, &question->graph, error);
    if (!question->asked)
        return false;
    if (!question->asked->no_cache)
        question->key = key_of("graph meta", question->message);
    return look_graph_up(request, question, error);
}

/* Only graphs are worth sharing between calls in flight. */
static const sp_method methods[] = {
    {"/shardplan.v1.Meta/InferOp", &shardplan__v1__op_request__descriptor, infer_op,
     .packed = true},
    {"/shardplan.v1.Meta/InferOps", &shardplan__v1__ops_request__descriptor, infer_ops,
     .lane = SP_LANE_BULK, .packed = true},
    {"/shardplan.v1.Meta/InferGraph", &shardplan__v1__graph_meta_request__descriptor, infer_graph,
     .pure = true, .packed = true},
    {0},
};

const sp_service sp_meta_service = {.methods = methods};
