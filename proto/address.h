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
bool sp_address_equal(const sp_address *a, const sp_address *b);

typedef struct sp_address_name {
    char text[272];
} sp_address_name;

/* As sp_address_parse reads it. */
sp_address_name sp_address_text(const sp_address *address);

/* The pid of whoever listens on a Unix socket: 0 if it is hidden from us, -1 if nobody does. */
int sp_address_listening_process(const sp_address *address);
