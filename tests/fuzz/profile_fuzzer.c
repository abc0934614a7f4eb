/* A cluster profile file. One that is taken is still taken with every figure filled in. */
#include "daemon/server/codec/cluster_codec.h"
#include "proto/json.h"
#include "tests/fuzz/fuzz.h"

void fuzz_one(sp_arena *arena, sp_bytes input, sp_error *error)
{
    const Shardplan__V1__Cluster *message =
        sp_message_from_contents(arena, &shardplan__v1__cluster__descriptor, input, error);
    sp_cluster cluster, again;
    if (message && sp_cluster_decode(message, &cluster, error))
        FUZZ_CHECK(sp_cluster_decode(sp_cluster_encode(arena, &cluster), &again, error));
}
