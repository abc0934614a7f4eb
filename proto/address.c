#include "proto/address.h"

#include "base/parse.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static bool parse_unix(const char *path, int length, sp_address *address, sp_error *error)
{
    if (strncmp(path, "///", 3) == 0)
        path += 2, length -= 2;
    if (length <= 0)
        return sp_fail(error, SP_INVALID, "the address unix: needs a path after it");
    if (length >= (int)sizeof address->path)
        return sp_fail(error, SP_INVALID, "the socket path %s is longer than %zu bytes", path,
                       sizeof address->path - 1);
    memcpy(address->path, path, (size_t)length);
    return true;
}

bool sp_address_parse(const char *text, sp_address *address, sp_error *error)
{
    *address = (sp_address){0};
    while (isspace((unsigned char)*text))
        text++;
    int length = (int)strnlen(text, 4096);
    while (length && isspace((unsigned char)text[length - 1]))
        length--;
    if (strncasecmp(text, "unix:", 5) == 0)
        return parse_unix(text + 5, length - 5, address, error);

    const char *colon = strrchr(text, ':');
    int64_t port;
    if (!colon || colon == text || strchr(text, '/') || colon - text >= (int)sizeof address->host ||
        !sp_parse_int(colon + 1, 0, UINT16_MAX, &port, error))
        return sp_fail(error, SP_INVALID,
                       "'%.200s' is not an address; write HOST:PORT or unix:PATH", text);
    const int bracket = text[0] == '[' && colon[-1] == ']';
    snprintf(address->host, sizeof address->host, "%.*s", (int)(colon - text) - 2 * bracket,
             text + bracket);
    address->port = (int)port;
    return true;
}

bool sp_address_is_local(const sp_address *address)
{
    struct in_addr four;
    struct in6_addr six;
    return address->path[0] || strcasecmp(address->host, "localhost") == 0 ||
           (inet_pton(AF_INET, address->host, &four) == 1 && ntohl(four.s_addr) >> 24 == 127) ||
           (inet_pton(AF_INET6, address->host, &six) == 1 && IN6_IS_ADDR_LOOPBACK(&six));
}
