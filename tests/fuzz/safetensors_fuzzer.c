/* The JSON of a header, taken as that of a file with 64 bytes of data. */
#include "client/lib/checkpoint/safetensors.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>

enum { DATA_BYTES = 64 };

void fuzz_one(sp_arena *arena, sp_bytes input, sp_error *error)
{
    int64_t size;
    sp_safetensors_header_size(input, 1 << 20, &size, error);

    const uint64_t length = input.length;
    char *header = sp_alloc(arena, SP_HEADER_LENGTH_BYTES + length, 1);
    memcpy(header, &length, SP_HEADER_LENGTH_BYTES);
    memcpy(header + SP_HEADER_LENGTH_BYTES, input.data, length);
    const sp_bytes whole = {header, SP_HEADER_LENGTH_BYTES + length};
    sp_safetensors file = {0};
    if (!sp_safetensors_parse(arena, whole, (int64_t)whole.length + DATA_BYTES, &file, error))
        return;
    for (int i = 0; i < file.boxes.count; i++) {
        const sp_stored_box *box = &file.boxes.items[i];
        FUZZ_CHECK(box->start >= 0 && box->bytes >= 0 && box->bytes <= DATA_BYTES - box->start);
    }
    sp_safetensors_header(arena, &file);
}
