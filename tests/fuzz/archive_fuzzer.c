/* A .pt2 archive, or the JSON inside one, which a mutated archive's checksum would hide. */
#include "client/lib/graph/archive.h"
#include "client/lib/graph/export.h"
#include "daemon/server/codec/graph_decode.h"
#include "tests/fuzz/fuzz.h"

void fuzz_one(sp_arena *arena, sp_bytes input, sp_error *error)
{
    const Shardplan__V1__Graph *message;
    if (*(const char *)input.data == 'P') {
        message = sp_archive_read(arena, "input", input, error);
    } else {
        const sp_tree *program = sp_tree_parse(arena, input, error);
        message = program ? sp_export_read(arena, arena, program, error) : NULL;
    }
    const sp_graph *graph;
    if (message)
        sp_graph_parse(arena, sp_message_pack(arena, message), &(sp_graph_options){0}, &graph,
                       error);
}
