/* Where a daemon listens: HOST:PORT or unix:PATH. */
#pragma once

#include "base/error.h"

typedef struct sp_address {
    char path[108]; /* of a Unix socket; empty for TCP */
    char host[256]; /* without brackets */
    int port;
} sp_address;

bool sp_address_parse(const char *text, sp_address *address, sp_error *error);
/* A Unix socket, "localhost", or a loopback address in numbers. */
bool sp_address_is_local(const sp_address *address);
