#include "daemon/server/access.h"

#include "base/checked.h"
#include "base/file.h"
#include "base/parse.h"
#include "base/suggest.h"
#include "base/utf8.h"

#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { ALL_RIGHTS = (1 << SP_RIGHT_NONE) - 1, SHORTEST_TOKEN = 16, LONGEST_TOKEN = 500 };

static const char *const right_names[] = {"plan", "cache", "jobs", "workers", "none", "all"};
static const char *const grantee_names[] = {"anyone", "user", "group", "token", "certificate"};

static int find_word(sp_arena *arena, const char *word, const char *const *known, int count,
                     const char *expected, sp_error *error)
{
    sp_suggestion suggestion = {word};
    for (int i = 0; i < count; i++) {
        if (sp_same_name(word, known[i]))
            return i;
        sp_suggestion_offer(&suggestion, known[i]);
    }
    sp_error_set(error, SP_INVALID, "'%.80s' is not %s%s", word, expected,
                 sp_suggestion_text(arena, &suggestion));
    return -1;
}

static bool parse_rights(sp_arena *arena, char *text, unsigned *rights, sp_error *error)
{
    int count = 0;
    for (char *word, *rest; (word = strtok_r(text, ", \t", &rest)); text = NULL, count++) {
        const int right = find_word(arena, word, right_names, SP_COUNT_OF(right_names),
                                    "plan, cache, jobs, workers, all or none", error);
        if (right < 0)
            return false;
        *rights |= right < SP_RIGHT_NONE ? 1U << right : right == SP_RIGHT_NONE ? 0 : ALL_RIGHTS;
    }
    return count || sp_fail(error, SP_INVALID, "no rights follow the colon; write 'none' for none");
}

bool sp_access_add_grant(sp_arena *arena, sp_access *access, char *text, sp_error *error)
{
    char *colon = strrchr(text, ':');
    if (!colon)
        return sp_fail(error, SP_INVALID, "write it as in 'user alice: cache, jobs'");
    *colon = '\0';
    char *name = sp_trimmed(arena, text);
    const int grantee =
        find_word(arena, strsep(&name, " \t"), grantee_names, SP_COUNT_OF(grantee_names),
                  "anyone, user, group, token or certificate", error);
    if (grantee < 0)
        return false;
    if ((grantee == SP_GRANT_ANYONE) != !name)
        return sp_fail(error, SP_INVALID, name ? "'%s' takes no name" : "'%s' needs a name",
                       grantee_names[grantee]);
    sp_grant *grant = SP_PUSH(arena, &access->grants);
    *grant = (sp_grant){(sp_grantee)grantee, sp_trimmed(arena, name ? name : "")};
    return parse_rights(arena, colon + 1, &grant->rights, error);
}

bool sp_access_add_token(sp_arena *arena, sp_access *access, char *text, sp_error *error)
{
    const char *name = sp_trimmed(arena, strsep(&text, ":"));
    const char *path = sp_trimmed(arena, text ? text : "");
    if (!*name || !*path)
        return sp_fail(error, SP_INVALID, "write it as NAME: FILE, with the secret in the file");
    *SP_PUSH(arena, &access->tokens) = (sp_token){name, path};
    return true;
}

/* Digests are compared, so the time taken says nothing of a secret. */
static sp_digest digest_of_secret(const char *secret)
{
    sp_hasher hasher;
    sp_hasher_start(&hasher, "token");
    sp_hash_string(&hasher, secret);
    return sp_hasher_finish(&hasher);
}

static bool read_secret(sp_arena *arena, sp_token *token, sp_error *error)
{
    sp_bytes text;
    if (!sp_file_read(arena, token->path, 1 << 16, &text, error))
        return false;
    text = sp_utf8_from_file(arena, text);
    const char *secret = sp_trimmed(arena, sp_strndup(arena, text.data, text.length));
    size_t length = 0;
    while (secret[length] >= ' ' && secret[length] <= '~')
        length++;
    if (secret[length] || length < SHORTEST_TOKEN || length > LONGEST_TOKEN)
        return sp_fail(error, SP_INVALID,
                       "%s must hold one line of %d to %d ASCII characters, such as the output of "
                       "`openssl rand -hex 32`",
                       token->path, SHORTEST_TOKEN, LONGEST_TOKEN);
    token->secret = digest_of_secret(secret);
    return true;
}

static bool resolve_grant(const sp_access *access, sp_grant *grant, sp_error *error)
{
    if (grant->grantee == SP_GRANT_ANYONE || grant->grantee == SP_GRANT_CERTIFICATE)
        return true;
    const struct passwd *user;
    const struct group *group;
    int64_t number;
    if (grant->grantee == SP_GRANT_TOKEN) {
        for (int i = 0; i < access->tokens.count; i++)
            if (strcmp(access->tokens.items[i].name, grant->name) == 0)
                return true;
    } else if (sp_parse_int(grant->name, 0, UINT32_MAX, &number, error)) {
        grant->id = (unsigned)number;
        return true;
    } else if (grant->grantee == SP_GRANT_USER && (user = getpwnam(grant->name))) {
        grant->id = user->pw_uid;
        return true;
    } else if (grant->grantee == SP_GRANT_GROUP && (group = getgrnam(grant->name))) {
        grant->id = group->gr_gid;
        return true;
    }
    return sp_fail(error, SP_INVALID, "grant: there is no %s '%s'", grantee_names[grant->grantee],
                   grant->name);
}

bool sp_access_resolve(sp_arena *arena, sp_access *access, sp_error *error)
{
    for (int i = 0; i < access->tokens.count; i++)
        if (!read_secret(arena, &access->tokens.items[i], error))
            return sp_fail_in(error, "token %s", access->tokens.items[i].name);
    for (int i = 0; i < access->grants.count; i++)
        if (!resolve_grant(access, &access->grants.items[i], error))
            return false;
    return true;
}

typedef struct identity {
    const sp_rpc_caller *caller;
    const sp_rpc_origin *user; /* on a Unix socket, else NULL */
    const char *token;         /* its name */
} identity;

static bool is_in_group(const sp_rpc_origin *user, gid_t group)
{
    for (int i = 0; i < user->group_count; i++)
        if (user->groups[i] == group)
            return true;
    return user->gid == group;
}

static bool applies(const sp_grant *grant, const identity *who)
{
    switch (grant->grantee) {
    case SP_GRANT_USER:
        return who->user && who->user->uid == grant->id;
    case SP_GRANT_GROUP:
        return who->user && is_in_group(who->user, grant->id);
    case SP_GRANT_TOKEN:
        return who->token && strcmp(who->token, grant->name) == 0;
    case SP_GRANT_CERTIFICATE:
        return who->caller->certificate[0] && (strcmp(grant->name, "*") == 0 ||
                                               strcmp(who->caller->certificate, grant->name) == 0);
    default:
        return true;
    }
}

static unsigned rights_of(const sp_access *access, const identity *who)
{
    if (who->user && (who->user->uid == 0 || who->user->uid == geteuid()))
        return ALL_RIGHTS;
    unsigned rights = 0, by_default = 1U << SP_RIGHT_PLAN;
    for (int i = 0; i < access->grants.count; i++) {
        const sp_grant *grant = &access->grants.items[i];
        if (grant->grantee == SP_GRANT_ANYONE)
            by_default = 0;
        if (applies(grant, who))
            rights |= grant->rights;
    }
    return rights | by_default;
}

static identity identify(const sp_access *access, const sp_rpc_caller *caller)
{
    identity who = {caller,
                    caller->origin && caller->origin->is_local_user ? caller->origin : NULL};
    if (caller->token[0]) {
        const sp_digest shown = digest_of_secret(caller->token);
        for (int i = 0; i < access->tokens.count; i++)
            if (memcmp(&shown, &access->tokens.items[i].secret, sizeof shown) == 0)
                who.token = access->tokens.items[i].name;
    }
    return who;
}

static void describe(const identity *who, sp_peer *peer)
{
    if (who->token)
        snprintf(peer->name, sizeof peer->name, "token %s", who->token);
    else if (who->caller->certificate[0])
        snprintf(peer->name, sizeof peer->name, "certificate %s", who->caller->certificate);
    else if (who->user)
        snprintf(peer->name, sizeof peer->name, "uid %u", (unsigned)who->user->uid);
    else
        snprintf(peer->name, sizeof peer->name, "anonymous");
    if (who->user && who->user->uid == geteuid() && who->user->path[0])
        snprintf(peer->owner_address, sizeof peer->owner_address, "unix:%.107s", who->user->path);
}

bool sp_access_check(const sp_access *access, const sp_rpc_caller *caller, sp_right right,
                     bool admits_strangers, sp_peer *peer, sp_error *error)
{
    const identity who = identify(access, caller);
    describe(&who, peer);
    if (right == SP_RIGHT_NONE)
        return true;
    /* A token meant for another daemon does not lock a user out of the local one. */
    if (caller->token[0] && !who.token && !who.user)
        return sp_fail(error, SP_UNAUTHENTICATED,
                       "the daemon does not know this token; check $SHARDPLAN_TOKEN");
    if (!caller->origin && !who.token && !caller->certificate[0] && !admits_strangers)
        return sp_fail(error, SP_UNAUTHENTICATED,
                       "the daemon needs a token ($SHARDPLAN_TOKEN) or a client certificate "
                       "($SHARDPLAN_TLS_CERT and $SHARDPLAN_TLS_KEY)");
    return rights_of(access, &who) >> right & 1 ||
           sp_fail(error, SP_DENIED,
                   "the caller (%s) lacks the right '%s'; call as the daemon's user on its Unix "
                   "socket, or add a 'grant' to its config file",
                   peer->name, right_names[right]);
}
