/* Who a caller is, and what it may do. */
#pragma once

#include "base/digest.h"
#include "daemon/server/service.h"
#include "proto/server.h"

typedef enum sp_grantee {
    SP_GRANT_ANYONE,
    SP_GRANT_USER,
    SP_GRANT_GROUP,
    SP_GRANT_TOKEN,
    SP_GRANT_CERTIFICATE,
} sp_grantee;

typedef struct sp_grant {
    sp_grantee grantee;
    const char *name;
    unsigned id;     /* of a user or a group */
    unsigned rights; /* a bit for each sp_right */
} sp_grant;

typedef struct sp_token {
    const char *name, *path;
    sp_digest secret;
} sp_token;

typedef struct sp_access {
    SP_LIST(sp_grant) grants;
    SP_LIST(sp_token) tokens;
} sp_access;

/* "user alice: cache, jobs" and "NAME: FILE". Both only parse. */
bool sp_access_add_grant(sp_arena *arena, sp_access *access, char *text, sp_error *error);
bool sp_access_add_token(sp_arena *arena, sp_access *access, char *text, sp_error *error);
/* Reads the tokens' files, and looks up users and groups. */
bool sp_access_resolve(sp_arena *arena, sp_access *access, sp_error *error);

typedef struct sp_peer {
    char name[280];
    char owner_address[120]; /* see sp_request_owner_address */
} sp_peer;

/* Names the caller in `peer`, and checks that it has `right`. A caller on the TLS port must show a
 * certificate or a token unless `admits_strangers`. */
bool sp_access_check(const sp_access *access, const sp_rpc_caller *caller, sp_right right,
                     bool admits_strangers, sp_peer *peer, sp_error *error);
