#include "proto/address.h"

#include "base/parse.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/un.h>
#include <unistd.h>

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

bool sp_address_equal(const sp_address *a, const sp_address *b)
{
    return strcmp(a->path, b->path) == 0 && strcmp(a->host, b->host) == 0 && a->port == b->port;
}

sp_address_name sp_address_text(const sp_address *address)
{
    sp_address_name name;
    if (address->path[0])
        snprintf(name.text, sizeof name.text, "unix:%s", address->path);
    else
        snprintf(name.text, sizeof name.text, strchr(address->host, ':') ? "[%s]:%d" : "%s:%d",
                 address->host, address->port);
    return name;
}

int sp_address_listening_process(const sp_address *address)
{
    struct sockaddr_un name = {AF_UNIX};
    memcpy(name.sun_path, address->path, sizeof name.sun_path);
    const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return -1;
    struct ucred process = {0};
    if (connect(probe, (struct sockaddr *)&name, sizeof name) == 0)
        getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &process, &(socklen_t){sizeof process});
    else if (errno != EAGAIN) /* a full backlog */
        process.pid = -1;
    close(probe);
    return process.pid;
}
