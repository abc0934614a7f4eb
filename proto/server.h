/* The serving end of gRPC, on a libuv loop. */
#pragma once

#include "proto/rpc.h"

typedef struct sp_rpc_server sp_rpc_server;

enum { SP_RPC_MAX_GROUPS = 1024 };

/* Who is at the other end of an adopted socket, as the kernel tells. */
typedef struct sp_rpc_origin {
    bool is_local_user; /* false over TCP, where the rest is 0 */
    uid_t uid;
    gid_t gid;
    int group_count;
    gid_t groups[SP_RPC_MAX_GROUPS];
    char path[108]; /* of the socket that was called; may be empty */
} sp_rpc_origin;

/* What is known of a call before its first message. */
typedef struct sp_rpc_caller {
    char method[200];
    const sp_rpc_origin *origin; /* NULL on the TLS port */
    /* Equal for the calls of one connection, and perhaps for others: a hash of gRPC's name for it.
     */
    uint32_t connection;
    char token[512];       /* from "authorization: Bearer ..."; may be empty */
    char certificate[256]; /* the common name of a verified client certificate; may be empty */
} sp_rpc_caller;

typedef struct sp_rpc_server_options {
    size_t max_message_bytes;
    /* For messages on their way in. gRPC checks a message's size only once it has all of it. */
    size_t buffer_bytes;
    /* To listen with TLS: HOST:PORT and PEM texts. `client_roots` may be NULL. */
    const char *tls_address, *certificate_chain, *private_key, *client_roots;
    int max_tls_connections; /* older versions of gRPC ignore it; 0: any number */
    /* Must call sp_rpc_attach or sp_rpc_finish. */
    void (*accepted)(void *context, sp_rpc *rpc, const sp_rpc_caller *caller);
    /* After sp_rpc_server_stop, once every connection has gone. The server is then freed. */
    void (*stopped)(void *context);
    void *context;
} sp_rpc_server_options;

sp_rpc_server *sp_rpc_server_start(sp_pump *pump, const sp_rpc_server_options *options,
                                   sp_error *error);
int sp_rpc_server_tls_port(const sp_rpc_server *server);
/* Serves a connected, non-blocking socket without TLS, and closes it in the end. */
void sp_rpc_server_adopt(sp_rpc_server *server, int socket);
/* Takes no new calls; open ones go on. */
void sp_rpc_server_stop(sp_rpc_server *server);
/* After sp_rpc_server_stop: drops every connection. */
void sp_rpc_server_disconnect(sp_rpc_server *server);

/* Sends gRPC's own complaints to `write` instead of stderr. */
void sp_rpc_redirect_log(void (*write)(const char *message));

/* Starts receiving: one message, or every one. */
void sp_rpc_attach(sp_rpc *rpc, const sp_rpc_events *events, void *context, bool receives_many);
/* Inside `received`: the message, to be retained. */
sp_packet *sp_rpc_message(const sp_rpc *rpc);
/* Messages that wait for the peer to read. */
int sp_rpc_backlog(const sp_rpc *rpc);
/* The message that is on its way out, or NULL, and since when on sp_now's clock. */
const sp_packet *sp_rpc_unread(const sp_rpc *rpc, double *since);
/* Ends the call without waiting for the peer to read, and uncounts its packets. */
void sp_rpc_drop(sp_rpc *rpc, const sp_error *status);
void sp_rpc_send_packet(sp_rpc *rpc, sp_packet *packet);
/* Sends a last message together with the status OK. */
void sp_rpc_answer(sp_rpc *rpc, sp_packet *packet);
