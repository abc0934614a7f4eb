/* The daemon with one more method, whose computation a test controls. Its request is a CacheEntry:
 * `key` names the result, `bytes` is its size, and the computation lasts while the file `summary`
 * exists. `kind` makes it "fail" or "provisional". The answer's `keep` says whether it was cached.
 * HoldStore keeps the store to itself while the file exists, and writes "held" into it.
 */
#include "daemon/server/cache_control.h"
#include "daemon/server/daemon.h"
#include "shardplan/v1/admin.pb-c.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static bool compute(sp_request *request, void *context, sp_result *result, sp_error *error)
{
    const Shardplan__V1__CacheEntry *asked = context;
    const sp_stop stop = sp_request_stop(request);
    while (access(asked->summary, F_OK) == 0 && !sp_stop_cancelled(&stop)) {
        sp_request_progress(request, &(Shardplan__V1__CacheEntry)SHARDPLAN__V1__CACHE_ENTRY__INIT);
        usleep(5000);
    }
    if (strcmp(asked->kind, "fail") == 0)
        return sp_fail(error, SP_INFEASIBLE, "it fails");
    char *contents = SP_NEW(sp_request_arena(request), char, asked->bytes);
    for (size_t i = 0, length = strlen(asked->key); i < asked->bytes && length; i++)
        contents[i] = asked->key[i % length];
    *result =
        (sp_result){{contents, asked->bytes}, asked->key, !strcmp(asked->kind, "provisional")};
    return true;
}

static bool answer(sp_request *request, void *context, sp_bytes contents, bool cached,
                   sp_error *error)
{
    const Shardplan__V1__CacheEntry *asked = context;
    if (contents.length != asked->bytes)
        return sp_fail(error, SP_DAMAGED, "the entry has another size");
    Shardplan__V1__CacheEntry response = SHARDPLAN__V1__CACHE_ENTRY__INIT;
    response.key = asked->key;
    response.contents = (ProtobufCBinaryData){contents.length, (uint8_t *)contents.data};
    response.keep = cached;
    sp_request_send(request, &response);
    return true;
}

static bool handle(sp_request *request, const void *message, sp_error *error)
{
    (void)error;
    sp_hasher hasher;
    sp_hasher_start(&hasher, "probe");
    sp_hash_string(&hasher, ((const Shardplan__V1__CacheEntry *)message)->key);
    return sp_request_cached(request,
                             &(sp_computation){SP_BLOB_PLAN, sp_hasher_finish(&hasher),
                                               .compute = compute, answer, (void *)message});
}

static bool wait_at_gate(sp_store *store, void *path, sp_error *error)
{
    (void)store;
    FILE *gate = fopen(path, "w");
    if (!gate)
        return sp_fail(error, SP_INVALID, "no gate");
    fputs("held", gate);
    fclose(gate);
    while (access(path, F_OK) == 0)
        usleep(5000);
    return true;
}

static bool hold_store(sp_request *request, const void *message, sp_error *error)
{
    const Shardplan__V1__CacheEntry *asked = message;
    sp_request_send(request, asked);
    return sp_cache_with_store(sp_request_cache(request), wait_at_gate, asked->summary, error);
}

int main(int argc, char **argv)
{
    (void)argc;
    static const sp_method methods[] = {
        {"/test.Probe/Compute", &shardplan__v1__cache_entry__descriptor, handle, .pure = true},
        {"/test.Probe/Watch", &shardplan__v1__cache_entry__descriptor, handle,
         .streaming = SP_SERVER_STREAM},
        {"/test.Probe/HoldStore", &shardplan__v1__cache_entry__descriptor, hold_store,
         .lane = SP_LANE_BULK},
        {0},
    };
    return sp_daemon_main(argv, &(sp_service){methods});
}
