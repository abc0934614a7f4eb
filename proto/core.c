#include "proto/core.h"

#include <grpc/byte_buffer_reader.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

void sp_core_start(void)
{
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, grpc_init);
}

static void release_packet(void *packet)
{
    sp_packet_release(packet);
}

grpc_byte_buffer *sp_buffer_of_packet(sp_packet *packet)
{
    grpc_slice slice = grpc_slice_new_with_user_data(packet->bytes, packet->length, release_packet,
                                                     sp_packet_retain(packet));
    grpc_byte_buffer *buffer = grpc_raw_byte_buffer_create(&slice, 1);
    grpc_slice_unref(slice);
    return buffer;
}

sp_packet *sp_packet_of_buffer(grpc_byte_buffer *buffer)
{
    sp_packet *packet = sp_packet_create(grpc_byte_buffer_length(buffer));
    grpc_byte_buffer_reader reader;
    if (packet && grpc_byte_buffer_reader_init(&reader, buffer)) {
        size_t filled = 0;
        for (grpc_slice *slice; grpc_byte_buffer_reader_peek(&reader, &slice);) {
            memcpy(packet->bytes + filled, GRPC_SLICE_START_PTR(*slice), GRPC_SLICE_LENGTH(*slice));
            filled += GRPC_SLICE_LENGTH(*slice);
        }
        grpc_byte_buffer_reader_destroy(&reader);
    }
    grpc_byte_buffer_destroy(buffer);
    return packet;
}

void sp_slice_into(char *text, size_t size, grpc_slice slice)
{
    const size_t length = GRPC_SLICE_LENGTH(slice) < size ? GRPC_SLICE_LENGTH(slice) : size - 1;
    if (length)
        memcpy(text, GRPC_SLICE_START_PTR(slice), length);
    text[length] = '\0';
}

void sp_error_of_status(grpc_status_code code, grpc_slice details, sp_error *error)
{
    error->code = code == GRPC_STATUS_UNKNOWN ? SP_INTERNAL : (sp_code)code;
    sp_slice_into(error->message, sizeof error->message, details);
    /* gRPC has one code for a busy server and for a message past the limit. */
    if (error->code == SP_EXHAUSTED && strstr(error->message, "larger than max"))
        sp_error_set(error, SP_TOO_LARGE, "the message is past the size limit: %s", error->message);
}
